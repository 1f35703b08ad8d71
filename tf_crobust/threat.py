"""What the adversary may do."""

import dataclasses
import itertools

import numpy as np

from tf_crobust.errors import UserError, check_range

THREATS = ("linf", "rt", "union", "composition")


@dataclasses.dataclass(frozen=True)
class ThreatModel:
    """The budgets for noise, rotation and translation.

        ThreatModel(epsilon=8 / 255, max_rotation=30, max_translation=3)

    Args:
        epsilon: the most that noise may change a pixel, on a scale of 0 to 1.
        max_rotation: degrees, either way.
        max_translation: pixels, along each axis.
        fill: the value, from 0 to 1, that a warp reads outside the image.
    """

    epsilon: float
    max_rotation: float = 30.0
    max_translation: float = 3.0
    fill: float = 0.0

    def __post_init__(self) -> None:
        check_range("epsilon", self.epsilon, 0)
        if self.epsilon >= 1:
            raise UserError(
                f"epsilon is on a pixel scale of 0 to 1 and must be below 1; got {self.epsilon:g}. "
                f"For {self.epsilon:g} grey levels, give {self.epsilon:g}/255."
            )
        check_range("max_rotation", self.max_rotation, 0, 180)
        check_range("max_translation", self.max_translation, 0)
        check_range("fill", self.fill, 0, 1)
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, float(getattr(self, field.name)))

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

    def __str__(self) -> str:
        return (
            f"ε = {self.epsilon:.4g}, ±{self.max_rotation:g}°, "
            f"±{self.max_translation:g} px, fill {self.fill:g}"
        )


_PAPER_EPSILON = {"mnist": 0.3, "mnist_5k": 0.3, "cifar10": 0.031}


def resolve_threat(
    given: dict[str, float], dataset: str, of_run: dict[str, float] | None = None
) -> ThreatModel:
    """Completes the `given` budgets from the model's run, else from a data set of the paper."""
    name = dataset.replace("\\", "/").split("/")[-1].removesuffix(".npz").split(":")[0].lower()
    known = {"epsilon": _PAPER_EPSILON[name]} if name in _PAPER_EPSILON else {}
    budgets = {**(of_run or known), **given}
    if "epsilon" not in budgets:
        raise UserError(f"No noise budget is known for {dataset}: give --epsilon, such as 8/255.")
    return ThreatModel(**budgets)
