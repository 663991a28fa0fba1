"""A model that is loaded with attn_implementation="advmask", and no GatedModel."""

import copy
import subprocess
import sys

import pytest
import torch

from advmask_kernels import record_backends, register_with_transformers
from advmask_kernels.huggingface import attend
from tests.model_kinds import build, needs_5, real_logits

pytestmark = needs_5


@pytest.fixture
def on_our_kernels(monkeypatch):
    """With the kernels' own function, which a GatedModel of another test may have wrapped."""
    import transformers

    register_with_transformers()
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "advmask", attend)

    def switched(model):
        config = copy.deepcopy(model.config)
        ours = type(model)._from_config(config, attn_implementation="advmask")
        ours.load_state_dict(model.state_dict())
        return ours.eval()

    return switched


@pytest.mark.parametrize(
    "kind",
    [
        "bert",
        "modernbert",
        "vit",
        "gpt2",
        "mistral",
        "qwen3_next",
        "gemma2",
        "gpt_oss",
        "t5",
        "whisper",
    ],
)
def test_logits_and_weight_gradients(on_our_kernels, kind):
    def passes(model):
        logits = real_logits(model.requires_grad_()(**inputs), inputs)
        return logits, torch.autograd.grad(
            logits.sin().mean(), [*model.parameters()], materialize_grads=True
        )

    model, inputs = build(kind)
    with record_backends() as used:
        found = passes(on_our_kernels(model))
    assert set(used) == {"cpu"}
    torch.testing.assert_close(found, passes(model), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate(on_our_kernels, kind, cache):
    model, inputs = build(kind)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    found, right = (x.generate(**inputs, **options).logits for x in (on_our_kernels(model), model))
    torch.testing.assert_close(found, right, atol=3e-4, rtol=1e-3)


def test_a_mask_that_is_changed_in_place_is_read_again(on_our_kernels):
    model, inputs = build("llama")
    ours = on_our_kernels(model)
    with torch.inference_mode():
        mask = torch.ones(3, 1, 9, 9, dtype=torch.bool).tril()
        ours(inputs["input_ids"], attention_mask=mask)
        found = ours(inputs["input_ids"], attention_mask=mask.triu_(-2)).logits
        right = model(inputs["input_ids"], attention_mask=mask.float().log()).logits
    torch.testing.assert_close(found, right, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["gates", "score_gates", "token_gates", "baseline", "head_mask"])
def test_gates_are_refused_where_they_would_be_ignored(on_our_kernels, name):
    model, inputs = build("llama")
    with pytest.raises(ValueError, match=f"ignores {name};.* GatedModel"):
        on_our_kernels(model)(**inputs, **{name: torch.ones(3, 6)})


def test_the_kernels_import_transformers_only_to_register():
    program = (
        "import sys, advmask_kernels; assert 'transformers' not in sys.modules\n"
        "advmask_kernels.register_with_transformers(); import transformers\n"
        "assert 'advmask' in transformers.AttentionInterface() and 'advmask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
