"""How bounds pass through each kind of step, in float32. Tensors have the batch last.

`forward` carries planes from the inputs to the output, and `lines` gives linear bounds on the
output in terms of the inputs. Both leave room for the worst rounding of the model, and their own.
"""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np

from tf_crobust.proofs import program
from tf_crobust.proofs.program import FORWARD_RAMP, RAMP_GAIN, Shape
from tf_crobust.proofs.prover.planes import OWN_ROUNDINGS, Planes, around
from tf_crobust.proofs.prover.sliding import Crop, Sliding
from tf_crobust.proofs.rounding import TINY, terms_of, worst_share

# What a pass costs for each value that a step makes, in products.
_PRODUCTS_PER_VALUE = 16
# Skipping the rows of zeros in a product pays if no more than this share is left.
_SPARSE_SHARE = 0.8


class Lines(NamedTuple):
    """An output lies within `error` of `linear(inputs, gains) + offset`. All are [..., N] or None.

    Args:
        above: for a ReLU, the share of its input's range above zero. Its lines hold only from
            above. From below, any line through zero holds whose slope lies between its own two.
    """

    offset: Any
    error: Any
    gains: Any = None
    above: Any = None

    def take(self, index: Any) -> "Lines":
        """A crop of them."""
        return Lines(*(part if part is None else part[index] for part in self))

    def of_cells(self, cells: Any) -> "Lines":
        """Those of some cells. A part that all cells share stays as it is."""
        return Lines(*(p if p is None or p.shape[-1] == 1 else p.take(cells, -1) for p in self))


class Operation:
    """A step that keeps each position of a picture apart. Calling it runs the step itself.

    Attributes:
        cost: of one pass, in products.
    """

    def __init__(self, shape: Shape, products: int = 0) -> None:
        self.shape, self.cost = shape, math.prod(shape) * (_PRODUCTS_PER_VALUE + products)

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def forward(self, *inputs: Planes) -> Planes:
        """Bounds on the output."""
        raise NotImplementedError

    def lines(self, *inputs: Planes) -> Lines:
        """They hold wherever the inputs lie within their bounds."""
        raise NotImplementedError

    def linear(self, values: np.ndarray, gains: Any = None) -> np.ndarray:
        """The linear part of its lines, on the sum of its inputs."""
        return values if gains is None else values * gains

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        """Coefficients on the output of `linear`, as coefficients on its input."""
        return self.linear(coefficients, gains)

    def cropped(self, crop: Crop) -> tuple[Self, Crop]:
        """The operation that makes a part of the output, and the part of the input it reads."""
        return self, crop


def dot(coefficients: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[N] in float64, for [..., N] and [..., N or 1]. Only short sums are taken in float32."""
    lines = len(values) if values.ndim == 4 else 1
    coefficients, values = (x.reshape(lines, -1, x.shape[-1]) for x in (coefficients, values))
    if values.shape[-1] == 1:
        return (values.swapaxes(1, 2) @ coefficients)[:, 0].sum(axis=0, dtype=np.float64)
    return np.einsum("lun,lun->ln", coefficients, values).sum(axis=0, dtype=np.float64)


def dot_share(shape: Shape) -> float:
    """How far `dot` may be off on a tensor of that shape, as a share of its terms' sizes."""
    return worst_share(math.prod(shape[len(shape) == 3 :]) + 2)


def operation_of(node: program.Node, source: Shape, roundings: int) -> Operation:
    """For a node whose first source has that shape, and whose terms are rounded so often."""
    step = node.step
    if isinstance(step, program.Rearrangement):
        return Rearranged(step.places, source)
    if isinstance(step, program.Sum):
        return Summed(node.shape, roundings)
    if isinstance(step, program.Rectifier):
        return Rectified(node.shape, step.leak, roundings)
    if isinstance(step, program.Pooling):
        return (Maximum if step.is_max else Mean)(node, source, roundings)
    kinds = {program.Scale: Scaled, program.Dense: Product, program.Convolution: Convolved}
    return kinds[type(step)](node, source, roundings)


class Affine(Operation):
    """A step with weights. `product` takes them, their sizes or their squares.

    Attributes:
        share: the slack of `forward`, as a share of the sizes of a sum's terms.
    """

    def __init__(
        self, node: program.Node, weights: Any, terms: int, readers: int, roundings: int
    ) -> None:
        super().__init__(node.shape, terms)
        self.weights = np.ascontiguousarray(weights, np.float32)
        self.sizes = abs(self.weights)
        self.offset, offset_size = (
            np.broadcast_to(getattr(node.step, name, 0), node.shape)[..., None].astype(np.float32)
            for name in ("offset", "offset_size")
        )
        self.share = worst_share(2 * roundings + OWN_ROUNDINGS)
        self._share_back = worst_share(roundings + readers + OWN_ROUNDINGS)
        underflow = TINY * (1 + float(self.sizes.sum()))
        self.slack = self.share * offset_size + underflow
        self._slack_back = (self._share_back + dot_share(node.shape)) * offset_size + underflow

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        return self.linear(*values) + self.offset

    def product(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The step with those weights, and without its offset."""
        raise NotImplementedError

    def linear(self, values: np.ndarray, gains: Any = None) -> np.ndarray:
        return self.product(values, self.weights)

    def forward(self, *inputs: Planes) -> Planes:
        """The middle goes through the weights, and the radius through their sizes."""
        middle, radius = inputs[0].middle_and_radius()
        radius[0] += self.share * inputs[0].size
        middle, radius = self.linear(middle), self.product(radius, self.sizes)
        middle[0] += self.offset
        radius[0] += self.slack
        return around(middle, radius)

    def lines(self, *inputs: Planes) -> Lines:
        error = self.product(self._share_back * inputs[0].size, self.sizes)
        return Lines(self.offset, error + self._slack_back)


class Scaled(Affine):
    """An elementwise product."""

    def __init__(self, node: Any, source: Shape, roundings: int) -> None:
        weights = np.broadcast_to(node.step.weights, source)[..., None]
        super().__init__(node, weights, 0, 0, roundings)

    def product(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return values * weights

    def cropped(self, crop: Crop) -> tuple[Self, Crop]:
        part = copy.copy(self)
        part.weights = self.weights[crop]
        return part, crop


class Product(Affine):
    """A dense layer."""

    def __init__(self, node: Any, source: Shape, roundings: int) -> None:
        weights = node.step.weights
        super().__init__(node, weights, len(weights), terms_of(weights.T), roundings)
        self._turned = np.ascontiguousarray(self.weights.T)

    def product(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rows = np.moveaxis(values, -2, 0)
        flat = rows.reshape(len(rows), -1)
        # Beside a ReLU, many rows are zero in all the cells of an image.
        if (used := flat.any(axis=1)).mean() < _SPARSE_SHARE:
            flat, weights = flat[used], weights[used]
        result = weights.T * flat if len(flat) == 1 else weights.T @ flat
        return np.ascontiguousarray(np.moveaxis(result.reshape(-1, *rows.shape[1:]), 0, -2))

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        return self.product(coefficients, self._turned)


class _Windowed(Operation):
    sliding: Sliding

    def cropped(self, crop: Crop) -> tuple[Self, Crop]:
        part = copy.copy(self)
        part.sliding, reads = self.sliding.cropped(crop)
        return part, reads


class Convolved(_Windowed, Affine):
    """A convolution."""

    def __init__(self, node: Any, source: Shape, roundings: int) -> None:
        kernel, readers = node.step.weights, terms_of(node.step.weights.swapaxes(-1, -2))
        super().__init__(node, np.moveaxis(kernel, -1, 0), kernel[..., 0].size, readers, roundings)
        self.sliding = Sliding(source[:2], kernel.shape[:2], node.step.strides, node.step.padding)
        self._rows = kernel.reshape(len(kernel), -1, kernel.shape[-1]).astype(np.float32)

    def product(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.sliding.convolved(values, weights)

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        shape = *coefficients.shape[:2], *self.weights.shape[2:], -1
        return self.sliding.scattered(lambda i: (self._rows[i] @ coefficients).reshape(shape))


class Mean(_Windowed, Affine):
    """Pooling by the mean."""

    def __init__(self, node: Any, source: Shape, roundings: int) -> None:
        count = math.prod(node.step.size)
        super().__init__(node, [1 / count], count, count, roundings)
        self.sliding = Sliding(source[:2], *node.step[1:])

    def product(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.sliding.windows(values).sum(axis=(-4, -3)) * weights

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        row = (coefficients * self.weights)[:, :, None].repeat(self.sliding.size[1], axis=2)
        return self.sliding.scattered(lambda _: row)


class Maximum(_Windowed):
    """Max pooling. It is at least a blend of its window, and exceeds that by at most a gap."""

    def __init__(self, node: Any, source: Shape, roundings: int) -> None:
        count = math.prod(node.step.size)
        super().__init__(node.shape, _PRODUCTS_PER_VALUE * count)
        self.sliding = Sliding(source[:2], *node.step[1:])
        inside = self.sliding.windows(np.ones((*source[:2], 1, 1), np.float32))
        self._beyond = np.float32(np.where(inside, 0, -np.inf))
        self._share = worst_share(4 * count + 4 * OWN_ROUNDINGS)

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        return (self.sliding.windows(*values) + self._beyond).max(axis=(-4, -3))

    def linear(self, values: np.ndarray, gains: Any = None) -> np.ndarray:
        return _blend(self.sliding.windows(values), gains)[..., 0, 0, :, :]

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        return self.sliding.scattered(lambda i: gains[:, :, i] * coefficients[:, :, None])

    def forward(self, *inputs: Planes) -> Planes:
        """It is monotone, so each plane goes through alone."""
        ends, (planes,) = [], inputs
        for is_upper, plane in enumerate(planes.ends):
            shares, gap = self._shares_and_gap(plane[None])
            ends.append(self.linear(plane, shares))
            ends[-1][0] += is_upper * gap
        return Planes(np.array(ends)).widened(self._share * self(planes.size))

    def lines(self, *inputs: Planes) -> Lines:
        shares, gap = self._shares_and_gap(inputs[0].ends)
        return Lines(gap / 2, gap / 2 + self._share * self(inputs[0].size) + TINY, shares)

    def _shares_and_gap(self, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours move together, so their ranges are taken about the slopes that they share."""

        def about(common: Any) -> tuple[np.ndarray, ...]:
            reach = abs(slopes - common).sum(axis=1)
            low, high = windows[0, 0] - reach[0], windows[-1, 0] + reach[-1]
            floor = (low + self._beyond).max(axis=(-4, -3), keepdims=True)
            shares = np.where(high + self._beyond >= floor, high - floor + 1e-20, 0)
            return shares / shares.sum(axis=(-4, -3), keepdims=True), low, high

        windows = self.sliding.windows(ends)
        slopes = windows[:, 1:]
        shares, low, high = about(0)
        if slopes.size:
            shares, low, high = about(_blend(slopes.mean(axis=0), shares))
        top = (high - shares * (high - low) + self._beyond).max(axis=(-4, -3))
        return shares, top - _blend(low, shares)[..., 0, 0, :, :]


def _blend(windows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return (windows * shares).sum(axis=(-4, -3), keepdims=True)


class Rearranged(Operation):
    """Moves values, and so rounds nothing. It reads all of its input for any part of its output.

    Attributes:
        copies: the most places that one value goes to.
    """

    def __init__(self, places: np.ndarray, source: Shape) -> None:
        super().__init__(places.shape)
        self._places, self._source = places.ravel(), source
        self._is_reshape = np.array_equal(self._places, np.arange(math.prod(source)))
        self.copies = int(np.bincount(places[places >= 0]).max(initial=1))

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        return self.linear(*values)

    def linear(self, values: np.ndarray, gains: Any = None) -> np.ndarray:
        first, count = values.shape[: -1 - len(self._source)], values.shape[-1]
        if not self._is_reshape:
            values = values.reshape(*first, -1, count).take(self._places, axis=-2)
            values[..., self._places < 0, :] = 0
        return values.reshape(*first, *self.shape, count)

    def transposed(self, coefficients: np.ndarray, gains: Any = None) -> np.ndarray:
        flat = coefficients.reshape(-1, coefficients.shape[-1])
        if not self._is_reshape:
            total = np.zeros((math.prod(self._source) + 1, flat.shape[1]), np.float32)
            np.add.at(total, self._places, flat)
            flat = total[:-1]
        return flat.reshape(*self._source, -1)

    def forward(self, *inputs: Planes) -> Planes:
        return Planes(self.linear(inputs[0].ends))

    def lines(self, *inputs: Planes) -> Lines:
        return Lines(None, worst_share(self.copies + OWN_ROUNDINGS) * self(inputs[0].size))


class Summed(Operation):
    """Adds tensors of one shape."""

    def __init__(self, shape: Shape, roundings: int) -> None:
        super().__init__(shape)
        self._share = worst_share(2 * roundings + OWN_ROUNDINGS)

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        return sum(values[2:], values[0] + values[1])

    def forward(self, *inputs: Planes) -> Planes:
        return Planes(self(*(term.ends for term in inputs))).widened(self.lines(*inputs).error)

    def lines(self, *inputs: Planes) -> Lines:
        return Lines(None, self._share * self(*(term.size for term in inputs)) + TINY)


class Rectified(Operation):
    """ReLU, with a slope of `leak` below zero, from 0 to 1."""

    def __init__(self, shape: Shape, leak: float, roundings: int) -> None:
        super().__init__(shape)
        self.leak, self._share = leak, worst_share(roundings + OWN_ROUNDINGS)

    def __call__(self, *values: np.ndarray) -> np.ndarray:
        return np.maximum(values[0], self.leak * values[0])

    def slope(self, share: np.ndarray) -> np.ndarray:
        """The slope that lies that share of the way from the leak to 1."""
        return self.leak + (1 - self.leak) * share if self.leak else share

    def forward(self, *inputs: Planes) -> Planes:
        """It is monotone, so each plane goes through a line of its own."""
        (planes,) = inputs
        if planes.ends.shape[1] == 1:
            result = Planes(self(planes.ends))
            return result.widened(self._error(planes, planes.high)) if self.leak else result
        low, high = planes.ends[:, 0] - planes.reach, planes.ends[:, 0] + planes.reach
        shares = _share_above(low, high)
        shares[0] = leaning(shares[0], FORWARD_RAMP)
        result = Planes(planes.ends * self.slope(shares)[:, None])
        result.ends[1, 0] += self._lift(shares[1], low[1])
        result.reach = planes.reach * self.slope(shares)
        return result.widened(self._error(planes, high[1]))

    def lines(self, *inputs: Planes) -> Lines:
        """The chord across the range."""
        low, high = inputs[0].low, inputs[0].high
        share, error = _share_above(low, high), self._error(inputs[0], high)
        return Lines(self._lift(share, low), error, self.slope(share), share)

    def _lift(self, share: np.ndarray, low: np.ndarray) -> np.ndarray:
        return (self.leak - 1) * share * np.minimum(low, 0)

    def _error(self, planes: Planes, high: np.ndarray) -> np.ndarray:
        error = self._share * planes.size + 2 * TINY
        return error if self.leak else error * (high > 0)


def _share_above(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high / (high - low + TINY)).clip(0, 1)


def leaning(share: np.ndarray, ramp: float) -> np.ndarray:
    """From 0 to 1: the usual slope of a lower line, for a range with that share above zero."""
    return (RAMP_GAIN * share - ramp).clip(0, 1)
