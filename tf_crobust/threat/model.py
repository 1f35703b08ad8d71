"""The budgets of an attacker."""

import dataclasses
from typing import Any

import numpy as np

from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.kinds import Threat
from tf_crobust.threat.l2 import L2
from tf_crobust.threat.linf import Linf
from tf_crobust.threat.norm import Norm
from tf_crobust.threat.rotation import Rotation
from tf_crobust.threat.space import TransformSpace
from tf_crobust.threat.translation import Translation, half_pixel_shifts

NORM_BY_NAME: dict[str, Norm] = {norm.name: norm for norm in (Linf(), L2())}
NORMS = {name: norm.symbol for name, norm in NORM_BY_NAME.items()}
ROTATION_AND_TRANSLATION = (Rotation(), Translation())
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
        return tuple(map(self.key, Threat))

    def key(self, threat: str) -> str:
        """A threat's key in results: either norm's name stands for noise alone."""
        return self.norm if threat in NORMS else str(threat)

    @property
    def noise(self) -> Norm:
        """The norm that bounds the noise."""
        return NORM_BY_NAME[self.norm]

    @property
    def families(self) -> tuple[BuiltIn, ...]:
        """The families of its transforms, in the order of their columns."""
        return ROTATION_AND_TRANSLATION

    @property
    def space(self) -> TransformSpace:
        """The names and the limits of the transforms' parameters."""
        limits = [getattr(self, f.setting) for f in self.families for _ in f.parameters]
        return TransformSpace(self.families, [(-limit, limit) for limit in limits])

    @property
    def limits(self) -> np.ndarray:
        """The largest (θ, dx, dy)."""
        return self.space.high

    def grid(self, angles: int = 12, shifts: int = 5) -> np.ndarray:
        """Evenly spaced (θ, dx, dy), without repeats. The default is the paper's 300 points."""
        return self.space.lattice([angles, shifts, shifts])

    def half_pixel_shifts(self, count: int = 6) -> np.ndarray:
        """Upright transforms half a pixel off the grid, where a warp blurs most: up to count²."""
        return self.space.padded(half_pixel_shifts(self.max_translation, count))

    def budget(self, name: str) -> float:
        """The limit that a curve of that name varies."""
        return getattr(self, _field_of(name))

    def scaled(self, name: str, percent: int) -> "ThreatModel":
        """The threat model with that budget at a share of its size."""
        change: dict[str, Any] = {_field_of(name): self.budget(name) * percent / 100}
        return dataclasses.replace(self, **change)

    def __str__(self) -> str:
        noise = f"{'' if self.norm == 'linf' else self.noise.symbol + ' '}ε = {self.epsilon:.4g}"
        limits = [f.summary.format(getattr(self, f.setting)) for f in self.families]
        return ", ".join([noise, *limits, f"fill {self.fill:g}"])


def _field_of(budget: str) -> str:
    return budget if budget == "epsilon" else f"max_{budget}"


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
