"""The budgets of an attacker."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_crobust.errors import UserError, check_choice
from tf_crobust.settings import REQUIRED, Settings, declared, setting
from tf_crobust.threat import own
from tf_crobust.threat.blur import Blur
from tf_crobust.threat.brightness import Brightness
from tf_crobust.threat.contrast import Contrast
from tf_crobust.threat.cover import Cover
from tf_crobust.threat.family import BuiltIn, Transform, with_columns
from tf_crobust.threat.fill import FILL_MODES, grey_level
from tf_crobust.threat.gamma import Gamma
from tf_crobust.threat.hue import Hue
from tf_crobust.threat.jpeg import Jpeg
from tf_crobust.threat.kinds import Threat
from tf_crobust.threat.l2 import L2
from tf_crobust.threat.linf import Linf
from tf_crobust.threat.norm import Norm
from tf_crobust.threat.presets import PRESETS, USUAL_SHAPE
from tf_crobust.threat.rotation import Rotation
from tf_crobust.threat.saturation import Saturation
from tf_crobust.threat.shear import Shear
from tf_crobust.threat.space import TransformSpace
from tf_crobust.threat.translation import Translation, half_pixel_shifts
from tf_crobust.threat.white_balance import WhiteBalance
from tf_crobust.threat.zoom import Zoom

NORM_BY_NAME: dict[str, Norm] = {norm.name: norm for norm in (Linf(), L2())}
NORMS = {name: norm.symbol for name, norm in NORM_BY_NAME.items()}
ROTATION_AND_TRANSLATION = (Rotation(), Translation())
# Each of these has a column, and an entry in records, only if its limit is above zero.
OPTIONAL_FAMILIES = (
    *(Zoom(), Shear(), Contrast(), Brightness()),
    *(Cover(), Blur(), WhiteBalance(), Saturation(), Hue(), Gamma(), Jpeg()),
)
FAMILY_OF = {family.budget: family for family in (*ROTATION_AND_TRANSLATION, *OPTIONAL_FAMILIES)}
BUDGETS = {"epsilon": "epsilon", **{name: family.setting for name, family in FAMILY_OF.items()}}
# A user's parameter may have the name of any other family of ours that the threat lacks.
_RESERVED = ("epsilon", "zoom", "shear", "contrast", "brightness")
# Far past any image's side, and past what a search of so many parameters could cover.
MAX_TRANSLATION, MAX_PARAMETERS = 10_000, 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ThreatModel(Settings):
    """The budgets for noise and for transforms. Pixels are on a scale of 0 to 1.

        ThreatModel(epsilon=8 / 255, max_rotation=30, max_translation=3, max_zoom=0.1)

    Shear, zoom, rotation and shift come first, in that order and in one resampling. Then come
    cover, blur, white balance, saturation, hue, contrast, brightness, gamma and JPEG, then your own
    transforms, and last the noise.
    """

    epsilon: float = setting(REQUIRED, "The noise budget, from 0 to 1, such as 0.3 or 8/255.", 0)
    max_rotation: float = setting(30.0, "Degrees, either way.", 0, 180)
    max_translation: float = setting(3.0, "Pixels, along each axis.", 0, MAX_TRANSLATION)
    fill: float | str = setting(
        0.0, "Outside the image: 0 (black) to 1, reflect or edge.", 0, 1, choices=FILL_MODES
    )
    norm: str = setting(
        "linf", "Noise's size: its largest change to a pixel, or its length.", choices=NORMS
    )
    max_zoom: float = setting(0.0, "The picture grows or shrinks by up to this share.", 0, 1)
    max_shear: float = setting(0.0, "A row moves by up to this share of its height.", 0, 1)
    max_contrast: float = setting(0.0, "Pixels are multiplied by 1 plus or minus this.", 0, 1)
    max_brightness: float = setting(0.0, "Up to this is added to or taken from all pixels.", 0, 1)
    transforms: Sequence[Any] = setting((), "Your own cr.Transform objects, or module:Class.")
    max_cover: float = setting(0.0, "A grey square's side, as a share of the shorter side.", 0, 1)
    max_blur: float = setting(0.0, "The σ of a Gaussian blur, in pixels.", 0, 16)
    max_white_balance: float = setting(0.0, "Red and blue each change by up to this share.", 0, 1)
    max_saturation: float = setting(0.0, "Colours fade or deepen by up to this share.", 0, 1)
    max_hue: float = setting(0.0, "Degrees by which colours turn, either way.", 0, 180)
    max_gamma: float = setting(0.0, "Pixels are raised to a power from 2^−this to 2^this.", 0, 1)
    min_jpeg_quality: int = setting(0, "The lowest JPEG quality, or 0 for no JPEG.", 0, 100)
    # A point of a curve keeps the columns of its whole threat, even where a limit falls to zero.
    _kept: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        is_one = isinstance(self.transforms, str | type | Transform)
        given = [self.transforms] if is_one else self.transforms
        object.__setattr__(self, "transforms", tuple(map(own.resolved, given)))
        super().__post_init__()
        if self.epsilon >= 1 and self.norm == "linf":
            raise UserError(
                f"epsilon is on a pixel scale of 0 to 1 and must be below 1; got {self.epsilon:g}. "
                f"For {self.epsilon:g} grey levels, give {self.epsilon:g}/255."
            )
        if self.max_zoom == 1:
            raise UserError("max_zoom must be below 1, where the picture shrinks to nothing.")
        if self.min_jpeg_quality % 1:
            raise UserError(
                f"min_jpeg_quality is a whole number, such as 60; got {self.min_jpeg_quality}."
            )
        for name in (*BUDGETS.values(), "fill"):
            if not isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (int if name == Jpeg.setting else float)(value))
        ours = {*_RESERVED, *(n for f in self.built_in for n in (f.budget, *f.parameters))}
        names = collections.Counter([*ours, *(n for f in self.transforms for n in f.parameters)])
        if taken := [name for name, count in names.items() if count > 1]:
            raise UserError(f"The name {taken[0]} is taken: give your parameter another.")
        if len(self.space.names) > MAX_PARAMETERS:
            raise UserError(f"A threat's transforms have at most {MAX_PARAMETERS} parameters.")

    @classmethod
    def preset(cls, name: str, image_shape: Sequence[int], **changes: Any) -> "ThreatModel":
        """A named threat for images of shape [H, W, C], with any of its fields changed.

        ThreatModel.preset("camera", images.shape[1:], max_rotation=10)
        """
        check_choice("preset", name, PRESETS)
        if np.shape(image_shape) != (3,):
            raise UserError(f"A preset needs one image's (H, W, C); got {image_shape}.")
        return _completed(changes, PRESETS[name](image_shape), f"{name} in that norm")

    def record(self) -> dict[str, Any]:
        """As files store it: without the limits of zero and the transforms that it lacks."""
        values = {field.name: getattr(self, field.name) for field, _ in declared(self)}
        values["transforms"] = [own.described(family) for family in self.transforms]
        optional = {"transforms", *(family.setting for family in OPTIONAL_FAMILIES)}
        return {name: value for name, value in values.items() if value or name not in optional}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ThreatModel) and self.record() == other.record()

    def __hash__(self) -> int:
        return hash(json.dumps(self.record(), sort_keys=True))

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
    def built_in(self) -> tuple[BuiltIn, ...]:
        """Those of our families that it has."""
        optional = [f for f in OPTIONAL_FAMILIES if self.limit(f) or f.budget in self._kept]
        return (*ROTATION_AND_TRANSLATION, *(f.sized_for(self.limit(f)) for f in optional))

    def limit(self, family: BuiltIn) -> float:
        """How far the parameters of one of our families run."""
        return family.limit_of(getattr(self, family.setting))

    @property
    def background(self) -> float:
        """The grey level that shows through a transparent picture."""
        return grey_level(self.fill)

    @property
    def families(self) -> tuple[Transform, ...]:
        """The families of its transforms, in the order of their columns."""
        return (*self.built_in, *self.transforms)

    @property
    def space(self) -> TransformSpace:
        """The names and the limits of the transforms' parameters."""
        ends = [pair for family in self.built_in for pair in family.ends(self.limit(family))]
        return TransformSpace(self.families, [*ends, *self.own_limits.values()])

    @property
    def own_limits(self) -> dict[str, tuple[float, float]]:
        """The limits of each parameter of the user's own transforms."""
        return {name: ends for family in self.transforms for name, ends in family.limits.items()}

    def grid(self, angles: int = 12, shifts: int = 5) -> np.ndarray:
        """Evenly spaced (θ, dx, dy). The default is the paper's 300 points.

        Any further parameters take well-spread values, one set for each point.
        """
        space = self.space
        rows = space.lattice([angles, shifts, shifts])
        if space.radius[3:].any():
            count = angles * shifts**2
            rows = np.resize(rows, (count, len(space.names)))
            rows[:, 3:] = np.random.default_rng(0).permutation(space.spread(count))[:, 3:]
        return rows

    def half_pixel_shifts(self, count: int = 6) -> np.ndarray:
        """Upright transforms half a pixel off the grid, where a warp blurs most: up to count²."""
        return self.space.padded(half_pixel_shifts(self.max_translation, count))

    @property
    def budget_names(self) -> tuple[str, ...]:
        """What a curve can be of. A user's parameter comes before a family of ours of that name."""
        return (*(name for name in BUDGETS if name not in self.own_limits), *self.own_limits)

    def budget(self, name: str) -> float:
        """The limit that a curve of that name varies."""
        if name in self.own_limits:
            return float(max(map(abs, self.own_limits[name])))
        return self.epsilon if name == "epsilon" else self.limit(FAMILY_OF[name])

    def scaled(self, name: str, percent: int) -> "ThreatModel":
        """The threat model with that budget at a share of its size."""
        change: dict[str, Any] = {
            "transforms": [own.narrowed(family, name, percent) for family in self.transforms]
        }
        if name in BUDGETS and name not in self.own_limits:
            limit, family = self.budget(name) * percent / 100, FAMILY_OF.get(name)
            change[BUDGETS[name]] = family.setting_for(limit) if family else limit
        return dataclasses.replace(self, **change, _kept=tuple(f.budget for f in self.built_in))

    @property
    def summaries(self) -> list[str]:
        """A short phrase for the limits of each transform, and one for the fill."""
        settings = [(family, getattr(self, family.setting)) for family in self.built_in]
        limits = [f.summary.format(value, percent=100 * value) for f, value in settings]
        limits += [f"{name} {low:g} to {high:g}" for name, (low, high) in self.own_limits.items()]
        return [*limits, f"fill {self.fill:{'' if isinstance(self.fill, str) else 'g'}}"]

    def in_words(self, row: np.ndarray) -> list[str]:
        """A phrase in people's units for each change that a row of `space` makes."""
        acting, phrases = np.where(self.space.is_place, 0, row), []
        for family, columns in with_columns(self.families):
            if not isinstance(family, BuiltIn):
                pairs = zip(family.parameters, row[columns], strict=True)
                phrases += [f"{name} {value:+.2g}" for name, value in pairs if value]
            elif acting[columns].any():
                phrases.append(family.in_words(*row[columns]))
        return phrases

    def __repr__(self) -> str:
        return f"ThreatModel({', '.join(f'{n}={getattr(self, n)!r}' for n in self.record())})"

    def __str__(self) -> str:
        noise = f"{'' if self.norm == 'linf' else self.noise.symbol + ' '}ε = {self.epsilon:.4g}"
        return ", ".join([noise, *self.summaries])


_PAPER_EPSILON = {"mnist": 0.3, "mnist_5k": 0.3, "cifar10": 0.031}


def resolve_threat(
    given: dict[str, Any],
    dataset: str,
    of_run: dict[str, Any] | None = None,
    image_shape: Sequence[int] = USUAL_SHAPE,
) -> ThreatModel:
    """Completes the `given` budgets from their `preset`, the model's run or the paper's data set.

    Args:
        image_shape: what a preset's limits follow.
    """
    given = dict(given)
    if preset := given.pop("preset", None):
        return ThreatModel.preset(preset, image_shape, **given)
    name = dataset.replace("\\", "/").split("/")[-1].removesuffix(".npz").split(":")[0].lower()
    known = {"epsilon": _PAPER_EPSILON[name]} if name in _PAPER_EPSILON else {}
    return _completed(given, of_run or known, dataset)


def _completed(given: dict[str, Any], usual: dict[str, Any], subject: str) -> ThreatModel:
    budgets = {**usual, **given}
    if "epsilon" not in given and budgets.get("norm", "linf") != usual.get("norm", "linf"):
        budgets.pop("epsilon", None)  # A budget in one norm says nothing of another.
    if "epsilon" not in budgets:
        raise UserError(f"No noise budget is known for {subject}: give --epsilon, such as 8/255.")
    return ThreatModel(**budgets)
