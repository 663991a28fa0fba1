"""All that the profile `fast` learns: a logistic regression, calibrated on validation data."""

import numpy as np
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from ..models.classifier import GatedClassifier
from .measuring import Rows
from .profiles import Profile
from .sensitivity import RESPELLING_FEATURES, SENSITIVITY, WORD_FEATURES, margins

_INVERSE_PENALTY = 0.1
# The whole state vector weighs as much as this many other features, or it would be memorised.
_STATE_WEIGHT = 9
_FURTHEST = 6  # standard deviations; a strange text must not be judged on one wild feature


class FastJudge(nn.Module):
    """The states have weights for each predicted class, and so give a second opinion on it."""

    mean: Tensor
    std: Tensor
    weight: Tensor
    bias: Tensor
    measure = SENSITIVITY

    def __init__(self, profile: Profile, model: GatedClassifier) -> None:
        super().__init__()
        self.profile, classes = profile, len(model.labels)
        sizes = {"gates": 4 * model.num_layers, "words": WORD_FEATURES}
        sizes |= {"respelling": RESPELLING_FEATURES, "states": model.hidden_size}
        self._groups = [name for name in sizes if name in profile.features]
        self._states = model.hidden_size * ("states" in self._groups)
        count = 2 + sum(sizes[name] for name in self._groups)
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("std", torch.ones(count))
        self.register_buffer("weight", torch.zeros(classes, count))
        self.register_buffer("bias", torch.zeros(classes))

    def _vectors(self, rows: Rows) -> Tensor:
        margin = margins(rows["logits"])
        return torch.column_stack([margin, margin.square(), *(rows[g] for g in self._groups)])

    def _standard(self, rows: Rows) -> Tensor:
        return ((self._vectors(rows) - self.mean) / self.std).clamp(-_FURTHEST, _FURTHEST)

    def _logits(self, rows: Rows) -> Tensor:
        predicted = rows["logits"].argmax(1)
        return (self._standard(rows).double() * self.weight[predicted]).sum(1) + self.bias[
            predicted
        ]

    def learn(self, rows: Rows, labels: Tensor, training: Tensor, validation: Tensor) -> None:
        taught = {name: x[training] for name, x in rows.items()}
        std, self.mean = torch.std_mean(self._vectors(taught), 0, correction=0)
        self.std = std.where(std > 1e-4, 1)
        classes, shared = len(self.bias), len(std) - self._states
        x, predicted = self._standard(taught).double().numpy(), taught["logits"].argmax(1).numpy()
        scale = (_STATE_WEIGHT / max(self._states, 1)) ** 0.5
        own = np.column_stack([np.ones(len(x)), x[:, shared:] * scale])
        shape = len(x), classes * own.shape[1]
        by_class = sparse.bsr_matrix((own[:, None], predicted, np.arange(len(x) + 1)), shape)
        regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=500)
        design = sparse.hstack([sparse.csr_matrix(x[:, :shared]), by_class], "csr")
        found = torch.from_numpy(regression.fit(design, labels[training].numpy()).coef_[0])
        of_class = found[shared:].view(classes, -1)
        self.weight[:, :shared], self.weight[:, shared:] = found[:shared], of_class[:, 1:] * scale
        self.bias[:] = of_class[:, 0] + regression.intercept_[0]
        self._calibrate(self._logits(rows)[validation].numpy(), labels[validation].numpy())

    def _calibrate(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """Platt scaling, to the chance of an attack where half of all texts are attacks."""
        scaling = LogisticRegression(class_weight="balanced").fit(logits[:, None], labels)
        if (slope := scaling.coef_[0, 0]) > 0:  # a handful of texts must not turn the ranking round
            self.weight *= slope
            self.bias.mul_(slope).add_(scaling.intercept_[0])

    def score(self, rows: Rows) -> np.ndarray:
        return self._logits(rows).sigmoid().numpy()
