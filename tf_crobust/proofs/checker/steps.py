"""The checker's own reading of each step of a program, as a function of flat float64 vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tf_crobust.proofs import program
from tf_crobust.proofs.program import Shape

Product = Callable[[np.ndarray], np.ndarray]
Back = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
# After a ReLU, many inputs are zero for all the cells of an image. Below this share, skip them.
_SPARSE_SHARE = 0.6


class AffineMap(NamedTuple):
    """x ↦ Mx + offset, on the joined values of its sources.

    Args:
        times_sizes: with each entry's size in its place, and `times_squares` with its square.
        back: takes some outputs in rising order [U] and coefficients [U, F] on them, and returns
            the same for the inputs that they read.
        inputs: how many it has.
        keeps_apart: whether each input goes to one output at most, and each output has one input.
    """

    times: Product
    times_sizes: Product
    times_squares: Product
    back: Back
    inputs: int
    offset: Any = 0.0
    offset_size: Any = 0.0
    keeps_apart: bool = False

    def times_transpose(self, functions: np.ndarray) -> np.ndarray:
        """Functions [F, outputs], as functions [F, inputs]."""
        units, coefficients = self.back(np.arange(functions.shape[1]), functions.T)
        whole = np.zeros((len(functions), self.inputs))
        whole[:, units] = coefficients.T
        return whole


class PiecewiseLinear(NamedTuple):
    """A function of one value that is straight between its kinks, such as ReLU."""

    leak: float
    ceiling: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        plain = np.clip(values, 0, self.ceiling)
        return plain + self.leak * np.minimum(values, 0) if self.leak else plain

    def lift(self, slope: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """With no ceiling and a leak up to 1: how far above zero a line must pass to clear it."""
        return np.maximum(self(low) - slope * low, self(high) - slope * high)


class MaxPool(NamedTuple):
    """`windows` [size, outputs] holds the places of each maximum's inputs.

    Where a window overhangs, it lists its nearest pixel again, and `is_inside` is False.
    """

    windows: np.ndarray
    is_inside: np.ndarray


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
        spots = _windows(shape, step.size, step, "edge" if step.is_max else "constant")
        if step.is_max:
            windows = spots[..., None] * shape[-1] + np.arange(shape[-1])
            is_inside = (_windows(shape, step.size, step, "constant") >= 0).T.repeat(shape[-1], 1)
            return MaxPool(windows.transpose(1, 0, 2).reshape(spots.shape[1], -1), is_inside)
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

        def back(units: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return units, a * scale[units, None]

        return AffineMap(times, sizes, squares, back, size, offset, offset_size, True)
    is_dense = isinstance(step, program.Dense)
    taps = None if is_dense else _windows(shape, step.weights.shape[:2], step, "constant")
    return _products(taps, shape, step.weights)._replace(offset=offset, offset_size=offset_size)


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

    def back(units: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        read = np.unique((rows := matrix[units]).indices)
        return read, rows[:, read].T @ a

    return AffineMap(times, times, times_squares, back, matrix.shape[1])


def _products(spots: np.ndarray | None, shape: Shape, kernel: np.ndarray) -> AffineMap:
    """Of a convolution over the windows in `spots`, or without them of a dense layer."""
    channels, filters = shape[-1], kernel.shape[-1]
    matrix = kernel.reshape(-1, filters)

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

    def back(units: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions, places = np.unique(units // filters, return_inverse=True)
        if len(units) < len(positions) * filters:
            whole = np.zeros((len(positions) * filters, a.shape[1]))
            whole[places * filters + units % filters] = a
            a = whole
        patches = matrix @ a.reshape(len(positions), filters, a.shape[1])
        if spots is not None:
            taps = spots[positions].ravel()
            positions = np.unique(taps[taps >= 0])
            scatter = picker(
                np.where(taps < 0, -1, np.searchsorted(positions, taps)), len(positions)
            )
            patches = scatter.T @ patches.reshape(len(taps), channels * a.shape[1])
        return (positions[:, None] * channels + np.arange(channels)).ravel(), patches.reshape(
            -1, a.shape[1]
        )

    return AffineMap(
        times(matrix), times(abs(matrix)), lambda x: times(matrix**2)(x), back, math.prod(shape)
    )
