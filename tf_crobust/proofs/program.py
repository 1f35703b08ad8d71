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
# In float32 two sigmoids can tie while their logits differ, but not if the logits differ by 0.005
# within ±8. So they are proved as logits that are clipped to that limit, and scaled down until the
# slack on a margin stands for that difference.
SIGMOID_LIMIT, SIGMOID_SCALE = 8.0, 1e-3
# A ReLU's lower line has a slope of gain × share − ramp, clipped, for the share of its interval
# above zero. CROWN's jumps at a half, but float32 and float64 must find nearly the same slope.
RAMP_GAIN, LEANING_RAMP, FLAT_RAMP = 8, 3.5, 7
# For planes on their way forward. It serves networks that were trained on intervals, and others.
FORWARD_RAMP = 5.5


class UnsupportedError(UserError):
    """A model that cannot be bounded."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Cannot prove anything of this model: {cause}. Proofs need a float32 graph of "
            "products with weights, sums, ReLUs, pooling and changes of shape, as interval_cnn "
            "has. Attacks take any model: leave out --certify."
        )
        self.cause = cause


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


class Scale(Weighted):
    """An elementwise product, with weights that are broadcast to the input."""


class Dense(Weighted):
    """A matrix product along the last axis, with weights [inputs, outputs]."""


@dataclasses.dataclass(frozen=True)
class Convolution(Weighted):
    """A convolution of [H, W, C], with weights [height, width, C, filters]."""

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
        head: what the model applies to its logits, as in `Value.head`.
        sigmoid_clip: the node that clips the logits of several sigmoids.
    """

    nodes: list[Node]
    window: CentredWindow | None = None
    head: str | None = None
    sigmoid_clip: int | None = None

    @property
    def num_classes(self) -> int:
        """How many scores it gives."""
        return self.nodes[-1].shape[0]

    def with_single_kinks(self) -> "Program":
        """The same function, whose ReLUs have no ceiling and a leak of 1 at most."""

        def scale(factor: float, offset: float = 0.0) -> Scale:
            return Scale(np.array(factor), np.array(offset), np.array(offset), roundings=2)

        nodes, moved = list[Node](), list[int]()
        for step, sources, shape in self.nodes:
            steps = [step]
            if isinstance(step, Rectifier):
                leak, ceiling = step
                steps = [Rectifier(leak)]
                if leak > 1:
                    steps = [scale(-1), Rectifier(1 / leak), scale(-leak)]
                if ceiling < np.inf:
                    steps += [scale(-1, ceiling), Rectifier(), scale(-1, ceiling)]
            sources = tuple(moved[source] for source in sources)
            for each in steps:
                nodes.append(Node(each, sources, shape))
                sources = (len(nodes) - 1,)
            moved.append(len(nodes) - 1)
        return Program(nodes, self.window, self.head)

    def first_units(self) -> np.ndarray:
        """Units are numbered through all the nodes. This has each node's first, and their count."""
        return np.cumsum([0, *(np.prod(node.shape, dtype=int) for node in self.nodes)])

    def is_pixelwise(self, place: int) -> bool:
        """Whether each value of a node is a constant, or one pixel that was scaled or moved."""
        step, sources, _ = self.nodes[place]
        keeps_apart = isinstance(step, Scale | Rearrangement)
        return step is None or (keeps_apart and self.is_pixelwise(sources[0]))
