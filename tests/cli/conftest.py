import json

import pytest

from advmask.cli import main
from tests import tiny


@pytest.fixture
def advmask(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, and gives its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        captured = capsys.readouterr()
        assert returned == status, captured.err
        return captured

    return run


@pytest.fixture
def reviews(tmp_path):
    rows = zip(*tiny.reviews(70, seed=5), strict=True)
    lines = [json.dumps({"text": text, "label": label}) + "\n" for text, label in rows]
    (tmp_path / "reviews.jsonl").write_text("".join(lines))
    return tmp_path / "reviews.jsonl"


@pytest.fixture(scope="session")
def detector_folder(detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    detector.save(folder)
    return folder
