"""The formula, a sample at a time and sharing no code with the package, and a check against it."""

from itertools import accumulate, pairwise

import torch

from advmask_kernels import gated_attention, gated_attention_varlen
from tests.kernels.targets import skip_if_too_long

NAMES = ("q", "k", "v", "gates", "score_gates")


def _one_sample(q, k, v, gate, score_gate, scale):
    scores = q @ k.mT * (scale * score_gate[:, None, None]).to(q.dtype)
    return gate[:, None, None].to(q.dtype) * (scores.softmax(-1) @ v)


def formula(q, k, v, gates=None, score_gates=None, key_mask=None, cu_seqlens=None, scale=None):
    batch = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    gates, score_gates = (
        (q.new_ones(1) if g is None else g).expand(batch, q.shape[1]) for g in (gates, score_gates)
    )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q * 0
    for b in range(batch):
        if cu_seqlens is None:
            keep = slice(None) if key_mask is None else key_mask[b]
            parts = q[b], k[b][:, keep], v[b][:, keep]
            out[b] = _one_sample(*parts, gates[b], score_gates[b], scale)
        else:
            rows = slice(*list(pairwise(cu_seqlens.tolist()))[b])
            parts = (x[rows].transpose(0, 1) for x in (q, k, v))
            out[rows] = _one_sample(*parts, gates[b], score_gates[b], scale).transpose(0, 1)
    return out


def padded_case(target, batch=2, heads=2, queries=17, keys=None, size=32):
    skip_if_too_long(target, max(queries, keys or 0))
    lengths = {"q": queries, "k": keys or queries, "v": keys or queries}
    case = {name: torch.randn(batch, heads, rows, size) for name, rows in lengths.items()}
    return _with_gates(case, batch, target)


def packed_case(target, lengths, heads=2, size=32, spare_rows=0):
    skip_if_too_long(target, max(lengths))
    case = {name: torch.randn(sum(lengths) + spare_rows, heads, size) for name in "qkv"}
    case = _with_gates(case, len(lengths), target)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=target.device)
    return case | {"cu_seqlens": offsets}


def _with_gates(case, batch, target):
    case = {name: x.to(target.device, target.dtype) for name, x in case.items()}
    shape = (batch, case["q"].shape[1])
    return case | {name: torch.randn(shape).to(target.device) for name in NAMES[3:]}


def call(case, **options):
    if "cu_seqlens" not in case:
        return gated_attention(**case, **options)
    longest = int(case["cu_seqlens"].diff().max())
    return gated_attention_varlen(**case, max_seqlen=longest, **options)


def differentiate(function, case, upstream, wanted=NAMES):
    leaves = {name: case[name].detach().requires_grad_() for name in wanted if name in case}
    out = function(case | leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def check(target, case, upstream=None, wanted=NAMES, zero_gate_grad="exact"):
    """The error against float64 is at most a few times eager PyTorch's own in the same dtype."""
    if upstream is None:
        upstream = torch.randn_like(case["q"])
    options = {"backend": target.backend, "zero_gate_grad": zero_gate_grad}
    ours = differentiate(lambda c: call(c, **options), case, upstream, wanted)
    eager = differentiate(lambda c: formula(**c), case, upstream, wanted)
    wide = case | {name: case[name].double() for name in NAMES if name in case}
    truth = differentiate(lambda c: formula(**c), wide, upstream, wanted)
    for name, right in truth.items():
        eager_error = (eager[name] - right).abs().max()
        if zero_gate_grad == "skip" and name in NAMES[3:]:
            right = right.masked_fill(case[name] == 0, 0)
        rounding = torch.finfo(target.dtype).eps * (32 if target.dtype == torch.float32 else 2)
        allowed = 4 * eager_error + rounding * right.abs().max().clamp(min=1)
        error = (ours[name] - right).abs().max()
        assert ours[name].shape == right.shape
        assert error <= allowed, f"{name}: off by {error:.3g}, allowed {allowed:.3g}"  # NaN fails
    return ours
