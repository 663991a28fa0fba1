"""The attacks' names, apart from the code so that `--help` can list them quickly."""

ATTACKS = (
    *("char-substitute", "char-delete", "char-insert", "char-swap", "homoglyph"),
    *("word-delete", "word-swap", "synonym", "antonym", "embedding", "masked-lm", "clare"),
    *("pwws", "textfooler"),
)
THESIS_ATTACKS = tuple(name for name in ATTACKS if name not in ("homoglyph", "pwws", "textfooler"))
FAMILIES = {
    "characters": ("char-substitute", "char-delete", "char-insert", "char-swap", "homoglyph"),
    "deletion and order": ("word-delete", "word-swap"),
    "related words": ("synonym", "antonym", "embedding", "pwws", "textfooler"),
    "masked LM": ("masked-lm", "clare"),
}
