"""Arguments, backend choice, and how the operation sits in PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from advmask_kernels import GatedSelfAttention, _ops, gated_attention, gated_attention_varlen
from tests.kernels.oracle import call, differentiate, formula, packed_case, padded_case
from tests.kernels.targets import Target

CPU = Target("cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.ones(2, 17, 32)),
        ("q", [1.0]),
        ("k", torch.ones(2, 2, 17, 32).double()),
        ("k", torch.ones(2, 3, 17, 32)),
        ("v", torch.ones(2, 2, 17, 32, device="meta")),
        ("v", torch.ones(2, 2, 16, 32)),
        ("gates", torch.ones(3)),
        ("gates", torch.ones(2, device="meta")),
        ("score_gates", torch.ones(2, 2, 1)),
        ("key_mask", torch.ones(2, 17)),
        ("key_mask", torch.ones(2, 16).bool()),
        ("zero_gate_grad", "fast"),
        ("backend", "gpu"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        gated_attention(**padded_case(CPU) | {name: value})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 3], "cu_seqlens decreases"),
        ([0, 5, 9], "cu_seqlens ends past"),
        ([0, 2**32 + 4], "cu_seqlens ends past"),
        ([-1, 4], "cu_seqlens must start at 0"),
        ([0, 7, 8], "max_seqlen is 6"),
        ([0.0, 4.0], "cu_seqlens must be int"),
    ],
)
def test_bad_offsets(backend, offsets, message):
    x = torch.ones(8, 2, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        gated_attention_varlen(x, x, x, torch.tensor(offsets), 6, backend=backend)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_auto_falls_back_and_a_named_backend_raises(dtype):
    case = padded_case(Target("reference", dtype))
    assert torch.equal(call(case), call(case, backend="reference"))
    assert call(case).dtype == dtype
    with pytest.raises(ValueError, match="backend 'cpu' cannot run this call: q is torch"):
        call(case, backend="cpu")


def test_boolean_gates():
    case = padded_case(CPU) | {"gates": torch.tensor([True, False])}
    torch.testing.assert_close(call(case), formula(**case))


def test_the_operator_passes_opcheck():
    inputs = [x.requires_grad_() for x in padded_case(CPU).values()]
    torch.library.opcheck(_ops.attention, ("cpu", True, *inputs, None, None, 17, 0.2, True, True))


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_as_one_graph(packed):
    case = packed_case(CPU, [3, 9]) if packed else padded_case(CPU)
    upstream = torch.randn_like(case["q"])

    def plain(c):
        return gated_attention_varlen(**c, max_seqlen=9) if packed else gated_attention(**c)

    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(differentiate(f, case, upstream) for f in (compiled, plain)))


def test_autocast_casts_as_for_torchs_attention():
    with torch.autocast("cpu"):
        assert call(padded_case(CPU)).dtype == torch.bfloat16


def test_a_second_derivative_raises():
    case = {name: x.requires_grad_() for name, x in padded_case(CPU).items()}
    (grad,) = torch.autograd.grad(call(case).sum(), case["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_the_result_can_be_changed_in_place():
    case = padded_case(CPU)
    case["q"] = case["q"].transpose(1, 2).contiguous().transpose(1, 2)
    upstream = torch.randn_like(case["q"])
    doubled = differentiate(lambda c: call(c).mul_(2), case, upstream)
    torch.testing.assert_close(doubled, differentiate(lambda c: 2 * call(c), case, upstream))


def test_threads_at_once():
    cases = [padded_case(CPU, queries=20 + 30 * i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(call, cases), map(call, cases)))


def test_module_equals_multihead_attention():
    ours, theirs = GatedSelfAttention(64, 2), torch.nn.MultiheadAttention(64, 2, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    theirs.out_proj = ours.out_proj
    x, keep = torch.randn(3, 9, 64), torch.arange(9) < torch.tensor([[9], [4], [1]])
    outs = ours(x, key_mask=keep), theirs(x, x, x, key_padding_mask=~keep)[0]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), ours.qkv.weight) for o in outs))
    assert torch.equal(ours(x, torch.zeros(2)), ours.out_proj.bias.expand_as(x))


def test_long_inputs_hold_no_score_matrix_and_imports_stay_light():
    program = """
import resource, sys, torch, advmask_kernels
assert not {"transformers", "triton", "advmask"} & set(sys.modules)
def peak(length):
    x = torch.randn(1, 1, length, 16, requires_grad=True)
    advmask_kernels.gated_attention(x, x, x, backend="cpu").sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(-peak(8) + peak(8192))
"""
    grown = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True)
    assert float(grown.stdout) < 64  # MB; the scores would take 256
