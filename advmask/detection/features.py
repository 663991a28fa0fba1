"""The feature vector that AdvNet judges."""

import torch
from torch import Tensor

from .auxiliary import AuxiliaryClassifiers
from .probing import Probe
from .profiles import Profile


def _mutated_prediction(probe: Probe) -> Tensor:
    confidence, predicted = probe.mutated_logits.softmax(1).max(1)
    return torch.stack([probe.target, predicted, confidence, predicted == probe.target], 1)


def _layer_predictions(classes: Tensor, target: Tensor) -> Tensor:
    matches = (classes == target[:, None]).sum(1)
    switches = (classes[:, 1:] != classes[:, :-1]).sum(1)
    return torch.column_stack([classes, matches, switches])


def features(probe: Probe, auxiliary: AuxiliaryClassifiers, profile: Profile) -> Tensor:
    mask = profile.masks.gates(probe.p) if profile.mask_values == "gates" else probe.p
    groups = {
        "F1": mask.flatten(1),
        "F1b": probe.active.flatten(1),
        "F2": _mutated_prediction(probe),
        "F3": _layer_predictions(auxiliary(probe.mutated_states), probe.target),
        "F4": _layer_predictions(auxiliary(probe.states), probe.target),
    }
    return torch.cat([groups[name].float() for name in profile.features], 1)


def feature_count(profile: Profile, layers: int, heads: int) -> int:
    sizes = {
        "F1": layers * heads,
        "F1b": layers * heads,
        "F2": 4,
        "F3": layers + 1,
        "F4": layers + 1,
    }
    return sum(sizes[name] for name in profile.features)
