"""A model as the prover and the checker take it: a few kinds of step, on one image, in float64."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_crobust.errors import UserError
from tf_crobust.networks import CentredWindow

Shape = tuple[int, ...]
Pair = tuple[int, int]
# Zeros or overhang above and below, then left and right.
Padding = tuple[Pair, Pair]


class UnsupportedError(UserError):
    """A model that cannot be bounded."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Cannot prove anything of this model: {cause}. Proofs need a float32 graph of "
            "products with weights, sums, ReLUs, pooling and changes of shape, as interval_cnn "
            "has. Attacks take any model: leave out --certify."
        )


@dataclasses.dataclass(frozen=True)
class Weighted:
    """Multiplies by `weights` and adds `offset`, which is broadcast to the output.

    Args:
        offset_size: the summed sizes of the constants that were folded into the offset.
        roundings: how often the model rounds a term, besides in the sum of the products.
    """

    weights: np.ndarray
    offset: np.ndarray
    offset_size: np.ndarray
    roundings: int


@dataclasses.dataclass(frozen=True)
class Scale(Weighted):
    """Value by value, with weights that are broadcast to the input."""


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """Along the last axis, with weights [inputs, outputs]."""


@dataclasses.dataclass(frozen=True)
class Convolution(Weighted):
    """Of [H, W, C], with weights [height, width, C, filters]."""

    strides: Pair
    padding: Padding


class Pooling(NamedTuple):
    """The maximum or the mean of each window of [H, W, C]. A mean counts padding as zeros."""

    is_max: bool
    size: Pair
    strides: Pair
    padding: Padding


class Rectifier(NamedTuple):
    """ReLU, with a slope of `leak` below zero, and flat above `ceiling`."""

    leak: float = 0.0
    ceiling: float = np.inf


class Rearrangement(NamedTuple):
    """Each output is the input at its entry of `places`, counted row by row, or 0 for −1."""

    places: np.ndarray


class Sum(NamedTuple):
    """Adds tensors of one shape."""


Step = Scale | Dense | Convolution | Pooling | Rectifier | Rearrangement | Sum


class Node(NamedTuple):
    """A step, the nodes that it reads, and the shape of its result. Node 0 is the input."""

    step: Step | None
    sources: tuple[int, ...]
    shape: Shape


class Program(NamedTuple):
    """The last node has a score for each class, and the highest is the model's answer.

    Args:
        window: what cuts the input from the pixels, if they are not the input themselves.
        sigmoid_scale: if the model ends in several sigmoids, the scores are their clipped logits
            times this.
    """

    nodes: list[Node]
    window: CentredWindow | None = None
    sigmoid_scale: float | None = None

    @property
    def num_classes(self) -> int:
        """How many scores it gives."""
        return self.nodes[-1].shape[0]

    def is_pixelwise(self, place: int) -> bool:
        """Whether each value of a node is a constant, or one pixel that was scaled or moved."""
        step, sources, _ = self.nodes[place]
        return step is None or (
            isinstance(step, Scale | Rearrangement) and self.is_pixelwise(sources[0])
        )

    def refinable(self, most_units: int) -> set[int]:
        """The inputs of ReLUs and maxima whose intervals a linear bound can tighten."""
        found = set()
        for step, sources, _ in self.nodes:
            if isinstance(step, Rectifier) or (isinstance(step, Pooling) and step.is_max):
                before, reads, shape = self.nodes[sources[0]]
                is_mean = isinstance(before, Pooling) and not before.is_max
                is_linear = isinstance(before, Weighted | Sum) or is_mean
                is_exact = len(reads) == 1 and self.is_pixelwise(reads[0])
                if is_linear and not is_exact and np.prod(shape) <= most_units:
                    found.add(sources[0])
        return found
