"""All that a detector of the papers learns: the auxiliary classifiers and AdvNet."""

import numpy as np
import torch
from torch import Tensor, nn

from ..models.classifier import GatedClassifier
from .advnet import AdvNet, train
from .auxiliary import AuxiliaryClassifiers
from .features import feature_count, features
from .measuring import Measure, Rows
from .probing import Probe, probing
from .profiles import Profile


class Judge(nn.Module):
    def __init__(self, profile: Profile, model: GatedClassifier) -> None:
        super().__init__()
        layers, classes = model.num_layers, len(model.labels)
        self.profile = profile
        self.auxiliary = AuxiliaryClassifiers(layers - 1, model.hidden_size, classes)
        self.advnet = AdvNet(feature_count(profile, layers, model.num_heads), profile.dense_sizes)
        self.eval()

    @property
    def measure(self) -> Measure:
        return probing(self.profile.masks)

    def learn(self, rows: Rows, labels: Tensor, training: Tensor, validation: Tensor) -> None:
        probe = Probe(**rows)
        self.auxiliary.fit(probe.states[training], probe.target[training])
        vectors = features(probe, self.auxiliary, self.profile)
        parts = [(vectors[part], labels[part].float()) for part in (training, validation)]
        train(self.advnet, parts[0], parts[1], self.profile.cutmix)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def score(self, rows: Rows) -> np.ndarray:
        logits: Tensor = self.advnet(features(Probe(**rows), self.auxiliary, self.profile))
        return logits.double().sigmoid().numpy()
