"""All that a detector learns: the auxiliary classifiers and AdvNet."""

import numpy as np
import torch
from torch import Tensor, nn

from .advnet import AdvNet, train
from .auxiliary import AuxiliaryClassifiers
from .features import feature_count, features
from .probing import Probe
from .profiles import Profile


class Judge(nn.Module):
    def __init__(self, profile: Profile, layers: int, heads: int, width: int, classes: int) -> None:
        super().__init__()
        self.profile = profile
        self.auxiliary = AuxiliaryClassifiers(layers - 1, width, classes)
        self.advnet = AdvNet(feature_count(profile, layers, heads), profile.dense_sizes)
        self.eval()

    @classmethod
    def fit(
        cls, profile: Profile, probe: Probe, labels: Tensor, parts: tuple[Tensor, Tensor], seed: int
    ) -> "Judge":
        """`parts` picks the training rows and the validation rows."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            _, layers, heads = probe.p.shape
            judge = cls(profile, layers, heads, probe.states.shape[2], probe.logits.shape[1])
            judge.auxiliary.fit(probe.states[parts[0]], probe.target[parts[0]])
            vectors = features(probe, judge.auxiliary, profile)
            training, validation = ((vectors[rows], labels[rows].float()) for rows in parts)
            train(judge.advnet, training, validation, profile.cutmix)
        return judge

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def score(self, probe: Probe) -> np.ndarray:
        logits: Tensor = self.advnet(features(probe, self.auxiliary, self.profile))
        return logits.double().sigmoid().numpy()
