"""Attacks a few sentences, and shows what the bundled detector makes of them."""

import advmask

SENTENCES = [
    "a warm , witty film that earns every one of its tears .",
    "the plot is a tired mess and the jokes fall flat .",
    "two gripping hours , carried by a wonderful cast .",
    "it looks expensive , but the story is hopelessly dull .",
    "a delightful comedy about growing old in a small town .",
    "the sequel wastes a fine director on a lazy script .",
]
ATTACKS = ["char-swap", "char-substitute", "char-delete", "char-insert", "word-delete", "word-swap"]


def main() -> None:
    detector = advmask.Detector.load()
    records = advmask.attack(detector.model, SENTENCES, ATTACKS, tries=len(ATTACKS), progress=True)
    originals = detector.detect([record.original for record in records])
    attacked = detector.detect([record.perturbed for record in records])
    print(f"\n{'':16}{'label':10}{'score':7}{'verdict':13}text")
    for record, *pair in zip(records, originals, attacked, strict=True):
        rows = zip(
            ("original", record.attack), pair, (record.original, record.perturbed), strict=True
        )
        for name, found, text in rows:
            verdict = "adversarial" if found.adversarial else "authentic"
            print(f"{name:16}{found.predicted_label:10}{found.score:<7.2f}{verdict:13}{text}")
        print()
    print(
        f"{len(records)} of {len(SENTENCES)} sentences were attacked with success. The detector "
        f"flagged {sum(bool(found.adversarial) for found in attacked)} of those attacks and "
        f"{sum(bool(found.adversarial) for found in originals)} of the originals."
    )


if __name__ == "__main__":
    main()
