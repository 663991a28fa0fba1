import csv

import pytest

from advmask import AdvmaskError, read_attack_log

COLUMNS = ["original_text", "perturbed_text", "original_output", "perturbed_output", "result_type"]


def pairs(path):
    return [(record.original, record.perturbed) for record in read_attack_log(path)]


def csv_log(tmp_path, rows):
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS[: len(rows[0])], *rows])
    return tmp_path / "log.csv"


@pytest.mark.parametrize(
    ("logged", "text"),
    [
        ("a [[fine]] [[[big]]] film", "a fine [big] film"),
        ("one<SPLIT>[[two]]", "one\ntwo"),
        (">>>>>>>> bad\n\nfilm", ">>>>>>>> bad\n\nfilm"),
        ("[[[[Sentence1]]]]: a<SPLIT>b<SPLIT>[[[[Sentence2]]]]: [[c]]", ("a\nb", "c")),
        ("[[[[Premise]]]]: a >>>> b>>>>[[[[Hypothesis]]]]: [[c]]", ("a >>>> b", "c")),
        ("a \x1b[92mfine\x1b[0m film", "a fine film"),
    ],
)
def test_only_successes_are_read_and_marks_are_removed(tmp_path, logged, text):
    rows = [[logged, logged, 1.0, 0.0, result] for result in ("Failed", "Successful", "Skipped")]
    assert pairs(csv_log(tmp_path, rows)) == [(text, text)]


def test_an_old_log_with_no_result_type(tmp_path):
    rows = [["p\n\n[[a]]", "p\n\n[[b]]", 1.0, 0.0], ["p\n\n[[c]]", "p\n\n[[d]]", 1.0, 1]]
    assert pairs(csv_log(tmp_path, rows)) == [(("p", "a"), ("p", "b"))]


def test_a_text_log(tmp_path):
    results = [
        "[[1 (91%)]] --> [[0 (69%)]]\n\na [[fine]] film\n\na [[fnie]] film",
        "[[1 (91%)]] --> [[[FAILED]]]\n\nsuperb",
        "[[1 (91%)]] --> [[0 (69%)]]\n\n[[[[P]]]]: x\n[[[[H]]]]: y\n\n[[[[P]]]]: x\n[[[[H]]]]: z",
    ]
    blocks = [f"{'-' * 45} Result {n} {'-' * 45}\n{text}\n" for n, text in enumerate(results, 1)]
    (tmp_path / "log.txt").write_text("".join(blocks) + "Number of successful attacks: 2\n")
    assert pairs(tmp_path / "log.txt") == [("a fine film", "a fnie film"), (("x", "y"), ("x", "z"))]


def test_a_log_that_went_through_a_spreadsheet(tmp_path):
    content = "Original Text;Perturbed Text;RESULT_TYPE\n[[a]];[[b]]; successful\nc;d;FAILED\n"
    (tmp_path / "log.csv").write_text(content)
    assert pairs(tmp_path / "log.csv") == [("a", "b")]
    (tmp_path / "log.csv").write_text(content + "e;f;Erfolgreich\n")
    with pytest.raises(AdvmaskError, match="result_type 'Erfolgreich'"):
        read_attack_log(tmp_path / "log.csv")


def test_another_file_is_refused(tmp_path):
    (tmp_path / "data.csv").write_text("text\nfine\n")
    with pytest.raises(AdvmaskError, match="not an attack log"):
        read_attack_log(tmp_path / "data.csv")


def test_an_empty_file_says_so(tmp_path):
    (tmp_path / "attacks.jsonl").touch()
    with pytest.raises(AdvmaskError, match="is empty"):
        read_attack_log(tmp_path / "attacks.jsonl")
