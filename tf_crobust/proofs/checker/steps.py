"""The checker's own reading of each step of a program, as a function of flat float64 vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tf_crobust.proofs import program
from tf_crobust.proofs.program import Shape

Product = Callable[[np.ndarray], np.ndarray]
# After a ReLU, many inputs are zero for all the cells of an image. Below this share, skip them.
_SPARSE_SHARE = 0.6


class AffineMap(NamedTuple):
    """x ↦ Mx + offset, on the joined values of its sources.

    Args:
        times_sizes: with each entry's size in its place, and `times_squares` with its square.
        keeps_apart: whether each input goes to one output at most, and each output has one input.
    """

    times: Product
    times_sizes: Product
    times_squares: Product
    times_transpose: Product
    offset: Any = 0.0
    offset_size: Any = 0.0
    keeps_apart: bool = False


class PiecewiseLinear(NamedTuple):
    """A function of one value that is straight between its kinks, such as ReLU."""

    leak: float
    ceiling: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        plain = np.clip(values, 0, self.ceiling)
        return plain + self.leak * np.minimum(values, 0) if self.leak else plain


class MaxPool(NamedTuple):
    """`windows` [size, outputs] holds the places of each maximum's inputs."""

    windows: np.ndarray


Step = AffineMap | PiecewiseLinear | MaxPool


def step_of(node: program.Node, shape: Shape) -> Step:
    """The step of a node whose first source has that shape."""
    step, size = node.step, math.prod(shape)
    if isinstance(step, program.Rectifier):
        return PiecewiseLinear(*step)
    if isinstance(step, program.Sum):
        return _by_matrix(sparse.hstack([sparse.eye(size)] * len(node.sources)))
    if isinstance(step, program.Rearrangement):
        matrix = picker(step.places.ravel(), size)
        return _by_matrix(matrix)._replace(keeps_apart=matrix.sum(axis=0).max() <= 1)
    if isinstance(step, program.Pooling):
        # An overhanging maximum lists its nearest pixel again, as the prover's does.
        spots = _windows(shape, step.size, step, "edge" if step.is_max else "constant")
        if step.is_max:
            windows = spots[..., None] * shape[-1] + np.arange(shape[-1])
            return MaxPool(windows.transpose(1, 0, 2).reshape(spots.shape[1], -1))
        shares = sparse.kron(sparse.eye(len(spots)), np.full(spots.shape[1], 1 / spots.shape[1]))
        means = shares @ picker(spots.ravel(), size // shape[-1])
        return _by_matrix(sparse.kron(means, sparse.eye(shape[-1])))
    assert isinstance(step, program.Weighted)
    offset, offset_size = (
        np.broadcast_to(part, node.shape).ravel() for part in (step.offset, step.offset_size)
    )
    if isinstance(step, program.Scale):
        scale = np.broadcast_to(step.weights, shape).ravel()
        times, sizes, squares = (each.__mul__ for each in (scale, abs(scale), scale**2))
        return AffineMap(times, sizes, squares, times, offset, offset_size, True)
    is_dense = isinstance(step, program.Dense)
    taps = None if is_dense else _windows(shape, step.weights.shape[:2], step, "constant")
    times, sizes, squares, transpose = _products(taps, shape, step.weights)
    return AffineMap(times, sizes, squares, transpose, offset, offset_size)


def picker(places: np.ndarray, size: int) -> sparse.csr_array:
    """The matrix whose rows each pick one place; a row of −1 picks nothing."""
    rows = np.flatnonzero(places >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, places[rows])), (len(places), size))


def _windows(shape: Shape, size: Shape, step: Any, beyond: Any) -> np.ndarray:
    """The pixels [outputs, size] of each window; −1 is padding."""
    numbered = np.arange(1, shape[0] * shape[1] + 1).reshape(shape[:2])
    views = np.lib.stride_tricks.sliding_window_view(np.pad(numbered, step.padding, beyond), size)
    return views[:: step.strides[0], :: step.strides[1]].reshape(-1, math.prod(size)) - 1


def _by_matrix(matrix: Any) -> AffineMap:
    """For a sparse matrix with no entry below zero."""
    matrix = sparse.csr_array(matrix)
    squares = matrix.power(2)
    times, times_squares = (lambda x: x @ matrix.T), (lambda x: x @ squares.T)
    return AffineMap(times, times, times_squares, lambda a: a @ matrix)


def _products(spots: np.ndarray | None, shape: Shape, kernel: np.ndarray) -> list[Product]:
    """Of a convolution over the windows in `spots`, or without them of a dense layer."""
    channels, filters = shape[-1], kernel.shape[-1]
    matrix = kernel.reshape(-1, filters)
    scatter = None if spots is None else picker(spots.ravel(), math.prod(shape[:-1])).T

    def times(weights: np.ndarray) -> Product:
        def product(x: np.ndarray) -> np.ndarray:
            if spots is not None:
                pixels = np.hstack([x, np.zeros((len(x), channels))]) if spots.min() < 0 else x
                x = pixels.reshape(len(x), -1, channels).take(spots, axis=1)
            rows = x.reshape(-1, len(weights))
            if spots is None and (used := rows.any(axis=0)).mean() < _SPARSE_SHARE:
                return (rows[:, used] @ weights[used]).reshape(len(x), -1)
            return (rows @ weights).reshape(len(x), -1)

        return product

    def times_transpose(a: np.ndarray) -> np.ndarray:
        patches = (a.reshape(-1, filters) @ matrix.T).reshape(len(a), -1, channels)
        if scatter is not None:
            pixels = scatter @ patches.swapaxes(0, 1).reshape(patches.shape[1], -1)
            patches = pixels.reshape(-1, len(a), channels).swapaxes(0, 1)
        return patches.reshape(len(a), -1)

    return [times(matrix), times(abs(matrix)), lambda x: times(matrix**2)(x), times_transpose]
