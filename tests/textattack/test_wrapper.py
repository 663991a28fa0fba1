"""Against the real TextAttack, which `make test-textattack` installs in its own environment."""

import copy
import importlib.util
import os
from collections import OrderedDict
from unittest import mock

import pytest

from advmask import read_attack_log
from tests import tiny
from tests.textattack.offline import prepare

if not os.environ.get("REQUIRE_TEXTATTACK") and importlib.util.find_spec("textattack") is None:
    pytest.skip("run by `make test-textattack`", allow_module_level=True)

TEXTS, LABELS = tiny.reviews(10, seed=4)


@pytest.fixture(scope="module")
def textattack(tmp_path_factory):
    with mock.patch.dict(os.environ):  # TextAttack moves HF_HOME
        prepare(tmp_path_factory.mktemp("textattack"))
        return importlib.import_module("textattack")


@pytest.fixture
def ours(textattack):
    return importlib.import_module("advmask.textattack")


def results(textattack, attack):
    textattack.shared.utils.set_seed(0)
    return [attack.attack(text, label) for text, label in zip(TEXTS, LABELS, strict=True)]


def succeeded(found):
    return [r for r in found if type(r).__name__ == "SuccessfulAttackResult"]


def test_a_recipe_finds_what_it_finds_on_transformers(textattack, ours, model):
    stock, tokenizer = copy.deepcopy(tiny.trained())
    tokenizer.model_max_length = 48
    theirs = textattack.models.wrappers.HuggingFaceModelWrapper(stock, tokenizer)
    pairs = [("a good film", "the plot is"), "bad"]
    assert ours.GatedModelWrapper(model)(pairs).flatten().tolist() == pytest.approx(
        theirs(pairs).softmax(1).flatten().tolist(), abs=1e-5
    )
    recipe = textattack.attack_recipes.DeepWordBugGao2018
    found = [
        succeeded(results(textattack, recipe.build(w)))
        for w in (ours.GatedModelWrapper(model), theirs)
    ]
    assert [r.original_text() for r in found[0]] == [r.original_text() for r in found[1]] != []


def test_attacking_classifier_and_detector_together(textattack, ours, detector):
    detector = copy.copy(detector)
    plain = textattack.attack_recipes.DeepWordBugGao2018.build(
        ours.GatedModelWrapper(detector.model)
    )
    joint = ours.against_detector(plain, detector)
    scores = detector.score([r.perturbed_text() for r in succeeded(results(textattack, plain))])
    detector.threshold = float(scores.mean())
    assert scores.max() > detector.threshold
    evading = succeeded(results(textattack, joint))
    assert evading
    assert not detector.predict([r.perturbed_text() for r in evading]).any()
    assert all(r.perturbed_result.output != r.original_result.output for r in evading)
    detector.threshold = 0
    assert not succeeded(results(textattack, joint))
    assert succeeded(results(textattack, plain))


@pytest.mark.parametrize("pair", [False, True])
def test_its_real_logs_read_back(textattack, ours, model, tmp_path, pair):
    attack = textattack.attack_recipes.DeepWordBugGao2018.build(ours.GatedModelWrapper(model))
    loggers = (
        textattack.loggers.CSVLogger(str(tmp_path / "log.csv"), color_method="file"),
        textattack.loggers.FileLogger(str(tmp_path / "log.txt"), color_method="file"),
    )
    examples = [
        OrderedDict(premise="the film", hypothesis=t) if pair else f"the\n{t}" for t in TEXTS
    ]
    found = [attack.attack(*row) for row in zip(examples, LABELS, strict=True)]
    expected = [
        (
            r.original_result.attacked_text.tokenizer_input,
            r.perturbed_result.attacked_text.tokenizer_input,
        )
        for r in succeeded(found)
    ]
    assert expected
    for logger, name in zip(loggers, ("log.csv", "log.txt"), strict=True):
        for result in found:
            logger.log_attack_result(result)
        logger.flush()
        assert [(r.original, r.perturbed) for r in read_attack_log(tmp_path / name)] == expected
