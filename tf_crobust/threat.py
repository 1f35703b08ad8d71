"""What the adversary may do."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from tf_crobust.errors import UserError, check_choice, check_range

THREATS = ("linf", "rt", "union", "composition")
# Each norm of the noise, and how it is written. `norms.py` has their arithmetic.
NORMS = {"linf": "ℓ∞", "l2": "ℓ2"}
MAX_TRANSLATION = 10_000


@dataclasses.dataclass(frozen=True)
class ThreatModel:
    """The budgets for noise, rotation and translation.

        ThreatModel(epsilon=8 / 255, max_rotation=30, max_translation=3)

    Args:
        epsilon: the most that noise may change the image, with pixels on a scale of 0 to 1.
        max_rotation: degrees, either way.
        max_translation: pixels, along each axis.
        fill: the value, from 0 to 1, that a warp reads outside the image.
        norm: how noise is measured: `linf`, by its largest change to a pixel, or `l2`, by its
            Euclidean length.
    """

    epsilon: float
    max_rotation: float = 30.0
    max_translation: float = 3.0
    fill: float = 0.0
    norm: str = "linf"

    def __post_init__(self) -> None:
        check_range("epsilon", self.epsilon, 0)
        check_choice("norm", self.norm, NORMS)
        if self.epsilon >= 1 and self.norm == "linf":
            raise UserError(
                f"epsilon is on a pixel scale of 0 to 1 and must be below 1; got {self.epsilon:g}. "
                f"For {self.epsilon:g} grey levels, give {self.epsilon:g}/255."
            )
        check_range("max_rotation", self.max_rotation, 0, 180)
        check_range("max_translation", self.max_translation, 0, MAX_TRANSLATION)
        check_range("fill", self.fill, 0, 1)
        for name in ("epsilon", "max_rotation", "max_translation", "fill"):
            object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def threats(self) -> tuple[str, ...]:
        """The keys of a result's four figures. Noise alone goes by the name of its norm."""
        return tuple(map(self.key, THREATS))

    def key(self, threat: str) -> str:
        """A threat's key in results: either norm's name stands for noise alone."""
        return self.norm if threat in NORMS else threat

    @property
    def limits(self) -> np.ndarray:
        """The largest (θ, dx, dy)."""
        return np.array([self.max_rotation, self.max_translation, self.max_translation], np.float32)

    def grid(self, angles: int = 12, shifts: int = 5) -> np.ndarray:
        """Evenly spaced (θ, dx, dy), without repeats. The default is the paper's 300 points."""
        axes = [
            np.unique(np.linspace(-limit, limit, count) if count > 1 else 0.0) + 0.0
            for limit, count in zip(self.limits.tolist(), (angles, shifts, shifts), strict=True)
        ]
        return np.array(list(itertools.product(*axes)), np.float32)

    def half_pixel_shifts(self, count: int = 6) -> np.ndarray:
        """Upright transforms half a pixel off the grid, where a warp blurs most: up to count²."""
        farthest = farthest_half_pixel(self.max_translation)
        shifts = np.unique(
            (np.floor(np.linspace(-farthest, farthest, count)) + 0.5).clip(-farthest, farthest)
        )
        return np.array(list(itertools.product([0], shifts, shifts)), np.float32)

    def __str__(self) -> str:
        return (
            f"{'' if self.norm == 'linf' else NORMS[self.norm] + ' '}"
            f"ε = {self.epsilon:.4g}, ±{self.max_rotation:g}°, "
            f"±{self.max_translation:g} px, fill {self.fill:g}"
        )


def farthest_half_pixel(reach: float) -> float:
    """The largest shift within `reach` that ends in half a pixel; the reach itself if none does."""
    return min(reach, max(0, math.floor(reach - 0.5)) + 0.5)


_PAPER_EPSILON = {"mnist": 0.3, "mnist_5k": 0.3, "cifar10": 0.031}


def resolve_threat(
    given: dict[str, Any], dataset: str, of_run: dict[str, Any] | None = None
) -> ThreatModel:
    """Completes the `given` budgets from the model's run, else from a data set of the paper."""
    name = dataset.replace("\\", "/").split("/")[-1].removesuffix(".npz").split(":")[0].lower()
    known = {"epsilon": _PAPER_EPSILON[name]} if name in _PAPER_EPSILON else {}
    usual: dict[str, Any] = dict(of_run or known)
    if given.get("norm", usual.get("norm", "linf")) != usual.get("norm", "linf"):
        usual.pop("epsilon", None)  # A budget in one norm says nothing of another.
    budgets = {**usual, **given}
    if "epsilon" not in budgets:
        raise UserError(f"No noise budget is known for {dataset}: give --epsilon, such as 8/255.")
    return ThreatModel(**budgets)
