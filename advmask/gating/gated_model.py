"""Head gates for a stock transformers model."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from advmask_kernels import check_backend
from advmask_kernels.huggingface import REFUSED, attention_name

from ..errors import AdvmaskError
from ..structure.attention_layers import AttentionStacks, ByStack, require_transformers_5
from .arguments import HARMLESS, check_arguments
from .head_outputs import HeadOutputs, token_layout
from .passes import AllRecorded, GatedPass, open_passes
from .projection_gates import ProjectionGates

Baseline = HeadOutputs | Mapping[str, Any]
_LOST_GATES = "this model would lose its gates under gradient checkpointing"


def _takes_our_attention(part: Any) -> bool:
    """Some models decline SDPA only because it has no sinks, or no cap on scores."""
    options = ("sinks", "attn_logit_softcapping")
    return bool(part._supports_sdpa) or any(hasattr(m, x) for m in part.modules() for x in options)


def _config_owners(parts: dict[str, Any], stacks: AttentionStacks) -> list[Any]:
    """The models and parts whose configs choose these layers' attention and its masks. There
    are none if any layer has attention that ours cannot stand in for."""
    sub_configs = [
        getattr(m.config, key, None) for m in parts.values() for key in m.config.sub_configs
    ]
    owners = []
    for layer in stacks.joined_layers:
        around = [
            part for name, part in parts.items() if not name or layer.name.startswith(f"{name}.")
        ]
        if not (stacks.is_replaceable and _takes_our_attention(around[-1])):
            return []
        owners += around
        if any(getattr(layer.module, "config", False) is config for config in sub_configs):
            owners.append(layer.module)
    return list(dict.fromkeys(owners))


def count_samples(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    given = kwargs.get(model.main_input_name), *args, *kwargs.values()
    for value in given:
        if isinstance(value, Tensor) and value.dim() > 0:
            return len(value)
    return None


def _count_tokens(inputs: dict[str, Any]) -> int | None:
    if (ids := inputs.get("input_ids")) is not None:
        return int(ids.shape[-1])
    return None if (embedded := inputs.get("inputs_embeds")) is None else int(embedded.shape[-2])


class GatedModel(nn.Module):
    """Gives a transformers 5 model differentiable head gates, until `remove` or a `with` ends.

    Call it as you would the model, adding `gates` or `score_gates`: [B, layers, heads] or
    [layers, heads]. A model with several stacks of layers takes a dict of those, such as
    {"encoder": ..., "decoder": ..., "cross": ...}, and its attributes below are such dicts too.
    The model is shared, not copied; only its choice of attention changes. Where transformers
    cannot replace the attention, as in DeBERTa, hooks gate the output projections' inputs instead.

    Args:
        backend: as for `gated_attention`.

    Attributes:
        num_layers: the layers with softmax attention.
        num_heads: of the widest layer, before any pruning.
        has_score_gates: False where the model runs its own attention.
        argument_names: those that the model and its parts take. Attention refuses any other.
    """

    def __init__(self, model: Any, *, backend: str = "auto") -> None:
        from transformers import PreTrainedModel

        super().__init__()
        require_transformers_5("GatedModel")
        check_backend(backend)
        self.stacks = stacks = AttentionStacks(model)
        self.model, self._backend, self.training = model, backend, model.training
        self.num_layers = stacks.for_user({name: size[0] for name, size in stacks.shapes.items()})
        self.num_heads = stacks.for_user({name: size[1] for name, size in stacks.shapes.items()})
        parts = {name: m for name, m in model.named_modules() if isinstance(m, PreTrainedModel)}
        self._owners = _config_owners(parts, stacks)
        self.has_score_gates = bool(self._owners)
        self._projection_gates = None if self._owners else ProjectionGates(model, stacks, backend)
        from . import hook  # noqa: F401  # late, since importing it loads much of transformers

        self._attention_name = attention_name(self._owners)
        signatures = [inspect.signature(part.forward) for part in parts.values()]
        self.argument_names = HARMLESS.union(*(each.parameters for each in signatures))
        self._checkpointable = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
        self._backends_used: dict[str, list[str | None]] = {
            name: [None] * size[0] for name, size in stacks.shapes.items()
        }
        self._replaced: dict[Any, str | None] = {}
        self._removed = False
        self._switch_attention()
        if self._projection_gates:
            self._projection_gates.attach()

    @property
    def layer_names(self) -> Any:
        """The attention module that each row of gates belongs to."""
        layers = self.stacks.layers
        return self.stacks.for_user({name: [each.name for each in layers[name]] for name in layers})

    @property
    def present(self) -> Any:
        """Bool [layers, heads]: False for a head that was pruned, or that a narrow layer lacks."""
        return self.split(self.stacks.present())

    @property
    def backends_used(self) -> Any:
        """For each layer, what ran it in the latest call: a backend, "model" for the model's own
        attention, or None."""
        return self.stacks.for_user(
            {name: list(used) for name, used in self._backends_used.items()}
        )

    @property
    def gate_shape(self) -> tuple[int, int]:
        """[layers, heads] of one tensor for all stacks, which `split` takes apart."""
        return self.stacks.joined_shape

    def open_gates(self, samples: int) -> Tensor:
        """Ones, [samples, *gate_shape], in float32 unless the model is more exact."""
        dtype = torch.promote_types(self.model.dtype, torch.float32)
        return torch.ones(samples, *self.gate_shape, dtype=dtype, device=self.model.device)

    def split(self, joined: Tensor) -> Any:
        """Gates as a call takes them, from one tensor that ends in `gate_shape`."""
        return self.stacks.split(joined)

    def own_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Without the entries that are no arguments of the model, such as a metric's targets."""
        return {k: x for k, x in batch.items() if k in self.argument_names or k in REFUSED}

    def forward(
        self,
        *args: Any,
        gates: ByStack | None = None,
        score_gates: ByStack | None = None,
        token_gates: ByStack | None = None,
        baseline: Baseline | None = None,
        zero_gate_grad: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the model on its own arguments, with gates.

        Args:
            gates: scale each head's output: [B, layers, heads] or [layers, heads].
            score_gates: scale each head's Q Kᵀ, and have the same shapes.
            token_gates: scale each head's output at each token: [B, layers, heads, tokens] or
                [layers, heads, tokens]. Given with `gates`, the two are multiplied.
            baseline: what a closed head gives in place of zeros. A head's output becomes
                `baseline + gate * (output - baseline)`. It is a `HeadOutputs`, or a dict of
                contrasting inputs to record one from.
            zero_gate_grad: as for `gated_attention`.
        """
        sites = {"gates": gates, "score_gates": score_gates, "token_gates": token_gates}
        samples = count_samples(self.model, args, kwargs)
        this_pass = self._inheriting_pass(sites, baseline, zero_gate_grad, samples)
        if this_pass.baseline is not None:
            this_pass.baseline.check_lines_up(self._layout(args, kwargs))
        return self._run(this_pass, args, kwargs)

    @torch.inference_mode(False)  # a later pass with gradients could not use inference tensors
    def head_outputs(self, *args: Any, **kwargs: Any) -> HeadOutputs:
        """Records what every head gives for the model's arguments, with no gates and no gradients.

        Later calls can take the result as their `baseline`.
        """
        this_pass = self._new_pass(count_samples(self.model, args, kwargs))
        this_pass.recorded = {}
        with torch.no_grad(), contextlib.suppress(AllRecorded):
            self._run(this_pass, args, kwargs)
        has_encoder = self.model.config.is_encoder_decoder
        mask_names = {
            stack: "decoder_" * (has_encoder and self.stacks.is_decoder(stack)) + "attention_mask"
            for stack in self.stacks.layers
        }
        return HeadOutputs(this_pass.recorded, self._layout(args, kwargs), mask_names)

    @contextlib.contextmanager
    def using(
        self,
        gates: ByStack | None = None,
        score_gates: ByStack | None = None,
        *,
        token_gates: ByStack | None = None,
        baseline: Baseline | None = None,
        zero_gate_grad: str | None = None,
    ) -> Iterator[Self]:
        """Gates whatever this thread does with the model in the block, such as `generate`.

        The arguments are as for `forward`. Token gates, and a baseline that is not a mean, fit
        only one number of tokens, and so cannot follow `generate`.
        """
        if self._is_checkpointing():
            raise AdvmaskError(f"in `using`, {_LOST_GATES}; call the GatedModel with them")
        sites = {"gates": gates, "score_gates": score_gates, "token_gates": token_gates}
        this_pass = self._inheriting_pass(sites, baseline, zero_gate_grad, None)
        with this_pass.opened(), self._checking_layouts(this_pass):
            yield self
        if self._is_checkpointing() and this_pass.found_on_thread:
            raise AdvmaskError(f"in `using`, {_LOST_GATES}; call the GatedModel with them")
        self._check_reach(this_pass, called=False)

    def _checking_layouts(self, this_pass: GatedPass) -> contextlib.AbstractContextManager[Any]:
        """In `using`, the inputs go straight to the model."""
        if (baseline := this_pass.baseline) is None or baseline.is_mean:
            return contextlib.nullcontext()

        def check(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if open_passes()[:1] == (this_pass,):
                baseline.check_lines_up(self._layout(args, kwargs))

        return self.model.register_forward_pre_hook(check, with_kwargs=True)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = inspect.signature(self.model.forward).parameters if args else ()
        return dict(zip(names, args, strict=False)) | kwargs

    def _layout(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        return token_layout(self.model.config, self._by_name(args, kwargs))

    def _run(self, this_pass: GatedPass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_arguments(kwargs)
        checkpointing = self._is_checkpointing()
        if self._projection_gates:
            if checkpointing:
                raise AdvmaskError(_LOST_GATES)
            if unknown := kwargs.keys() - self.argument_names:  # the model would drop it silently
                raise AdvmaskError(f"{type(self.model).__name__} takes no argument {min(unknown)}")
            if stacks := self._projection_gates.padded_stacks:
                tokens = _count_tokens(self._by_name(args, kwargs))
                this_pass.unpadded_tokens = dict.fromkeys(stacks, tokens) if tokens else {}
        elif kwargs.get("output_attentions", self.model.config.output_attentions):
            raise AdvmaskError("output_attentions is not supported: the kernels keep no weights")
        if checkpointing:
            kwargs["advmask_pass"] = this_pass
        with this_pass.opened():
            output = self.model(*args, **kwargs)
        if checkpointing and this_pass.found_on_thread:
            raise AdvmaskError(_LOST_GATES)
        self._check_reach(this_pass, called=True)
        return output

    def _new_pass(self, samples: int | None) -> GatedPass:
        """With no gates yet."""
        if self._removed:
            raise AdvmaskError("the gates were removed from this model; make a new GatedModel")
        self._switch_attention()
        sites: dict[str, dict[str, Tensor]] = {"gates": {}, "score_gates": {}}
        options = {"backend": self._backend}
        this_pass = GatedPass(self.stacks, sites, options, self.argument_names, samples)
        if self._projection_gates:
            this_pass.projections = self._projection_gates.attach()
        self._backends_used = this_pass.backends_used
        return this_pass

    def _inheriting_pass(
        self,
        sites: dict[str, ByStack | None],
        baseline: Baseline | None,
        zero_gate_grad: str | None,
        samples: int | None,
    ) -> GatedPass:
        """What is not given comes from the enclosing `using`."""
        if zero_gate_grad not in (None, "exact", "skip"):
            raise AdvmaskError(f"zero_gate_grad must be 'exact' or 'skip', not {zero_gate_grad!r}")
        given = {site: self.stacks.from_user(site, gates) for site, gates in sites.items()}
        if given["score_gates"] and not self.has_score_gates:
            raise AdvmaskError(
                f"score_gates is not supported: {type(self.model).__name__} has attention of its "
                "own, where only the heads' outputs can be gated"
            )
        if isinstance(baseline, Mapping):
            baseline = self.head_outputs(**baseline)
        elif not isinstance(baseline, HeadOutputs | None):
            raise AdvmaskError(
                "baseline must be a dict of contrasting inputs, what `head_outputs` gave, or the "
                f"`HeadOutputs.mean` of that, not a {type(baseline).__name__}"
            )
        this_pass = self._new_pass(samples)
        enclosing = [each for each in open_passes() if each.stacks is self.stacks]
        outer = enclosing[0] if enclosing else this_pass
        this_pass.sites = {site: gates | given[site] for site, gates in outer.sites.items()}
        this_pass.token_gates = outer.token_gates | given["token_gates"]
        this_pass.baseline = baseline or outer.baseline
        chosen = {"zero_gate_grad": zero_gate_grad} if zero_gate_grad else {}
        this_pass.options = outer.options | chosen
        return this_pass

    def _switch_attention(self) -> None:
        """Also before each pass, as the GatedModel of another model may share a config."""
        for owner in self._owners:
            if owner.config._attn_implementation != "advmask":
                self._replaced[owner] = owner.config._attn_implementation
                # The public setter would also switch parts whose attention is their own.
                owner.config._attn_implementation_internal = self._attention_name

    def _is_checkpointing(self) -> bool:
        return any(part.training and part.gradient_checkpointing for part in self._checkpointable)

    def _check_reach(self, this_pass: GatedPass, called: bool) -> None:
        """LayerDrop skips layers in training, and a stack may be idle, as an encoder whose outputs
        are given. Any other layer that the gates missed ran on attention of its own."""
        for stack, used in this_pass.backends_used.items():
            reached = len([backend for backend in used if backend])
            must_run = reached > 0 or (called and len(this_pass.backends_used) == 1)
            for layer, backend in zip(self.stacks.layers[stack], used, strict=True):
                config = getattr(layer.module, "config", self.model.config)
                is_unswitched = self._owners and config._attn_implementation != "advmask"
                if backend is None and (is_unswitched or (must_run and not layer.module.training)):
                    layers, heads = self.stacks.shapes[stack]
                    raise AdvmaskError(
                        f"this model is not supported: it has {layers} layers of {heads} heads, "
                        f"but the gates reached {reached}, and not {layer.name}"
                    )

    def remove(self) -> None:
        """Gives the model back the attention that it had."""
        for owner, implementation in self._replaced.items():
            owner.config._attn_implementation_internal = implementation
        if self._projection_gates:
            self._projection_gates.remove()
        self._replaced, self._removed = {}, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
