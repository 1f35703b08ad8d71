"""A family of transforms: named parameters with limits, and what they do to an image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.errors import UserError
from tf_crobust.threat.affine import AffineImages
from tf_crobust.threat.late import Tensor, tf

_OWN_RANGE_PIXELS = (
    4  # Nothing is known of a user's parameter, so its range counts as a small shift.
)
Limits = Mapping[str, tuple[float, float]]
# Two rows of three entries, each a number or a tensor, that act on (x, y, 1).
Matrix = tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]


class Transform:
    """A family of transforms of your own. Subclass this, and give it `limits` and `apply`.

        class Haze(cr.Transform):
            limits = {"haze": (0.0, 0.4)}

            def apply(self, images, parameters):
                return images + parameters[:, :, None, None] * (1 - images)

    Attributes:
        limits: the least and the greatest value of each parameter. With all of them at zero, the
            image must stay as it is.
    """

    limits: Limits = {}

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """The transformed images, by TensorFlow's ops. They are then clipped to [0, 1] for you.

        Args:
            images: float32 [N, H, W, C], from 0 to 1.
            parameters: float32 [N, K], with a column for each entry of `limits`.
        """
        raise NotImplementedError

    def reference(self, image: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Optional: one image [H, W, C] in NumPy, so that `verify` need not trust `apply`."""
        tensors = (tf.constant(array[None], tf.float32) for array in (image, parameters))
        return np.asarray(self.apply(*tensors), np.float64)[0]

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Optional, and needed for proofs: the lowest and the highest that each pixel can become.

        They must hold for all images from `low` to `high`, and for all parameters from `least`
        to `greatest`. The tensors are shaped as those of `apply`.
        """
        raise UserError(
            f"The transform {self.name} has no ranges method, so nothing can be proved about it. "
            "Give it one, or leave out proofs and the certified defence."
        )

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of its columns in a row of transforms."""
        return tuple(self.limits)

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        """The shift in pixels that changes an image about as much as one unit of each parameter."""
        return [_OWN_RANGE_PIXELS / (high - low or 1) for low, high in self.limits.values()]


class BuiltIn(Transform):
    """One of our families. Its parameters run as far as a field of the threat says.

    Its `apply` takes float64 too, and images that the family before it left outside [0, 1].

    Attributes:
        setting: that field.
        order: its place among our families, from the first that is applied to the last.
        summary: the limit in a few signs, and `wording` as what an attacker may do.
        labels: for each parameter, what a chart calls it.
        unit: of its parameters. With % they are shares.
        is_signed: whether they run either way, and not from 0.
        is_smooth: whether `affine` gives its parameters slopes.
        places: those of them that only say where it acts. They run from −1 to 1.
        channels: the numbers of channels that it takes, if not any.
        treats_places_alike: whether a shift by whole pixels does the same before it as after.
        compiles: whether XLA has its ops.
        is_discrete: whether it does nothing new between its `stops`.
        unprovable: why it has no `ranges`, if it has none.
        curvature: for `affine`, a bound on the second derivative of what a channel gives another.
    """

    setting: str
    order: int
    summary: str
    wording: str
    labels: Mapping[str, str]
    unit = unprovable = ""
    places: tuple[str, ...] = ()
    channels: tuple[int, ...] = ()
    is_signed = is_smooth = treats_places_alike = compiles = True
    is_discrete = False
    curvature = 0.0

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.labels)

    @property
    def budget(self) -> str:
        """What a curve calls its limit."""
        return self.setting.removeprefix("max_")

    @property
    def noun(self) -> str:
        """What people call it."""
        return self.budget.replace("_", " ")

    def limit_of(self, setting: float) -> float:
        """How far its parameters run at this value of its field. `setting_for` is the inverse."""
        return setting

    def setting_for(self, limit: float) -> float:
        """The value of its field that lets its parameters run so far."""
        return limit

    def sized_for(self, limit: float) -> "BuiltIn":
        """The family as a threat with this limit runs it."""
        return self

    def ends(self, limit: float) -> list[tuple[float, float]]:
        """The least and the greatest value of each parameter."""
        own = -limit if self.is_signed else 0.0, limit
        return [(-1.0, 1.0) if name in self.places else own for name in self.parameters]

    def stops(self, limit: float, image_shape: Sequence[int]) -> tuple[int, ...]:
        """If no gradient leads a search: how many even steps to try along each parameter."""
        return ()

    def affine(self, images: AffineImages, centres: Tensor, radii: Tensor) -> AffineImages:
        """The images under all parameters within `radii` of `centres`, which are [N, K].

        This serves a family that gives every pixel the same affine map of its colour.
        """
        channels = images.centre.shape[-1]
        colours = tf.eye(channels + 1, channels)[:, None] + 0 * centres[:, :1, None, None]

        def colour_map(parameters: Tensor) -> Tensor:
            """What each channel gives the others, and then what black becomes."""
            mapped = self.apply(colours, parameters)
            return tf.concat([mapped[:, :-1] - mapped[:, -1:], mapped[:, -1:]], 1)

        def times(matrix: Tensor, pixels: Tensor) -> Tensor:
            return sum(matrix[:, c, None] * pixels[..., c, None] for c in range(channels))

        middle, reach = colour_map(centres), images.reach
        slopes = images.carried(lambda slope: times(middle, slope))
        size = tf.reduce_sum(abs(images.centre) + reach, -1, keepdims=True)
        radius = times(abs(middle), images.radius)
        radius += self.curvature / 2 * radii[:, :1, None, None] ** 2 * size
        for name, axis in zip(self.parameters, np.eye(len(self.parameters)), strict=True):
            rate = (colour_map(centres + radii * axis) - colour_map(centres - radii * axis)) / 2
            slopes[name] = times(rate, images.centre) + rate[:, -1:]
            radius += times(abs(rate), reach)
        return AffineImages(times(middle, images.centre) + middle[:, -1:], slopes, radius)

    def amount(self, value: float, sign: str = "") -> str:
        """A value of a parameter in people's units, such as "1 px". `sign` may be "+"."""
        return f"{value * (100 if self.unit == '%' else 1):{sign}.3g}{self.unit}"

    def in_words(self, *values: float) -> str:
        """What these values of its parameters do, such as "blur 0.8 px"."""
        amounts = (self.amount(value, "+" * self.is_signed) for value in values)
        return f"{self.noun} {', '.join(amounts)}"


class Monotone(BuiltIn):
    """A family under which a pixel rises with its own value, and follows one parameter one way."""

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        lows, highs = ([self.apply(end, at) for at in (least, greatest)] for end in (low, high))
        return tf.minimum(*lows), tf.maximum(*highs)


class Geometric(BuiltIn):
    """A family that moves pixels. All such families share one bilinear resampling.

    Positions are measured from the image's centre, with x to the right and y down.
    """

    def matrix(self, *parameters: Tensor) -> Matrix:
        """Where an output position reads from."""
        raise NotImplementedError

    def stretch(self, limit: float) -> float:
        """The most by which it can enlarge a small step of an output position."""
        return 1.0

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        """How far a source position can move within `radii`, as a function of its absolute x, y."""
        raise NotImplementedError

    def tangents(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> list[Matrix]:
        """For each parameter, how a source position moves over its radius, to first order.

        What their sizes leave of the `drift` must bound the rest of the move.
        """
        raise NotImplementedError


def mapped(matrix: Matrix, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix times (x, y, 1). Entries that are a plain 0 cost nothing."""
    first, second = (
        sum(entry * value for entry, value in zip(row, (x, y, 1), strict=True) if _counts(entry))
        for row in matrix
    )
    return first, second


def _counts(entry: Any) -> bool:
    return not isinstance(entry, int | float) or entry != 0


def with_columns(families: Sequence[Transform]) -> Iterator[tuple[Transform, slice]]:
    """Each family, and where its parameters lie in a row."""
    start = 0
    for family in families:
        yield family, slice(start, start + len(family.parameters))
        start += len(family.parameters)


def in_reading_order(families: Sequence[Transform]) -> list[tuple[Geometric, slice]]:
    """The geometric families from the last to the first, which leads from output to source."""
    geometric = [(f, columns) for f, columns in with_columns(families) if isinstance(f, Geometric)]
    return sorted(geometric, key=lambda pair: -pair[0].order)


def after_resampling(families: Sequence[Transform]) -> list[tuple[Transform, slice]]:
    """The families that are not geometric, from the first that is applied to the last."""
    later = [(f, columns) for f, columns in with_columns(families) if not isinstance(f, Geometric)]
    return sorted(later, key=lambda pair: pair[0].order if isinstance(pair[0], BuiltIn) else np.inf)


def all_compile(families: Sequence[Transform]) -> bool:
    """Whether XLA has all their ops. Nothing says so of a user's."""
    return all(isinstance(family, BuiltIn) and family.compiles for family in families)


def check_channels(families: Sequence[Transform], channels: int) -> None:
    """Refuses a family that is not defined for such images."""
    for family in families:
        if isinstance(family, BuiltIn) and family.channels and channels not in family.channels:
            raise UserError(
                f"{family.setting} needs images of {' or '.join(map(str, family.channels))} "
                f"channels, and these have {channels}: set it to 0."
            )
