"""The attacks' names, apart from the code so that `--help` can list them quickly."""

ATTACKS = (
    *("char-substitute", "char-delete", "char-insert", "char-swap", "homoglyph"),
    *("word-delete", "word-swap", "synonym", "antonym", "embedding", "masked-lm", "clare"),
    *("pwws", "textfooler"),
)
