"""Named sets of the method's choices."""

from dataclasses import dataclass

from ..errors import AdvmaskError
from ..masks.config import MaskConfig

FEATURES = ("F1", "F1b", "F2", "F3", "F4")


@dataclass(frozen=True)
class Profile:
    """
    Attributes:
        features: any of F1 (the real-valued mask), F1b (the Boolean one), F2 (the mutated
            subnetwork's prediction), F3 (auxiliary predictions on it) and F4 (on the full network).
        mask_values: what F1 holds, "gates" or "p".
        dense_sizes: AdvNet's two dense layers.
    """

    name: str
    masks: MaskConfig
    features: tuple[str, ...] = ("F1", "F2", "F3")
    mask_values: str = "gates"
    dense_sizes: tuple[int, ...] = (32, 8)
    cutmix: bool = True

    def __post_init__(self) -> None:
        AdvmaskError.unless_all_hold(
            self,
            features=(bool(self.features) and {*self.features} <= {*FEATURES}, f"of {FEATURES}"),
            mask_values=(self.mask_values in ("gates", "p"), "'gates' or 'p'"),
            dense_sizes=(len(self.dense_sizes) == 2 and min(self.dense_sizes) > 0, "two sizes"),
        )

    @classmethod
    def named(cls, name: str) -> "Profile":
        if name not in _PROFILES:
            raise AdvmaskError(f"there is no profile {name!r}; choose from {', '.join(_PROFILES)}")
        return _PROFILES[name]


_PROFILES = {
    "paper": Profile(
        "paper", MaskConfig("score", threshold_on="p"), mask_values="p", dense_sizes=(32, 16)
    ),
    "thesis": Profile("thesis", MaskConfig("output", threshold_on="gates")),
}
