"""A family of transforms: named parameters with limits, and what they do to an image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tf_crobust.threat.late import Tensor

Limits = Mapping[str, tuple[float, float]]
# Two rows of three entries, each a number or a tensor, that act on (x, y, 1).
Matrix = tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]


class Transform:
    """A family of transforms."""

    limits: Limits = {}

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of its columns in a row of transforms."""
        return tuple(self.limits)

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        """The shift in pixels that changes an image about as much as one unit of each parameter."""
        return [4 / (high - low or 1) for low, high in self.limits.values()]


class BuiltIn(Transform):
    """One of our families. Its parameters run either way, as far as a field of the threat says.

    Attributes:
        setting: that field.
        summary: the limit in a few signs, and `wording` as what an attacker may do.
        labels: for each parameter, what a chart calls it.
    """

    setting: str
    summary: str
    wording: str
    labels: Mapping[str, str]

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.labels)


class Geometric(BuiltIn):
    """A family that moves pixels. All such families share one bilinear resampling.

    Positions are measured from the image's centre, with x to the right and y down.

    Attributes:
        order: its place among them, from the first that is applied to the last.
    """

    order: int

    def matrix(self, *parameters: Tensor) -> Matrix:
        """Where an output position reads from."""
        raise NotImplementedError

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        """How far a source position can move within `radii`, as a function of its absolute x, y."""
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
        yield family, slice(start, start := start + len(family.parameters))


def in_reading_order(families: Sequence[Transform]) -> list[tuple[Geometric, slice]]:
    """The geometric families from the last to the first, which leads from output to source."""
    geometric = [(f, columns) for f, columns in with_columns(families) if isinstance(f, Geometric)]
    return sorted(geometric, key=lambda pair: -pair[0].order)
