"""What the readers of all libraries have in common: constants, arithmetic and refusals."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.proofs.program import Padding, Pair, Pooling, UnsupportedError
from tf_crobust.proofs.readers.builder import Builder, NoRuleError, Value

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Sizes:
    """For each constant that was worked out from others, the summed sizes of its terms.

    Batch norm's offset is a difference, and rounding is a share of its terms and not of itself.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def of(self, constant: Any) -> np.ndarray:
        """Its own size, unless it was noted."""
        known = self._known.get(id(constant))
        return known[1] if known else abs(np.asarray(constant, np.float64))

    def note(self, result: Any, kind: str, *operands: Any) -> None:
        """`result` was made from the operands by `add`, `subtract`, `multiply` or `reshape`."""
        if kind == "reshape":
            size = self.of(operands[0]).reshape(np.shape(result))
        else:
            size = (np.multiply if kind == "multiply" else np.add)(*map(self.of, operands))
        self._known[id(result)] = result, size


@contextlib.contextmanager
def naming(kind: str, name: str) -> Iterator[None]:
    """Turns a missing rule into a refusal that names the op."""
    try:
        yield
    except NoRuleError as error:
        raise UnsupportedError(
            f"its op {name} ({kind}) {error.args[0] if error.args else 'has no rule'}"
        ) from None


def constant(operand: Any) -> np.ndarray:
    """An operand that must not depend on the pixels."""
    if isinstance(operand, Value):
        raise NoRuleError("has a second operand that depends on the pixels")
    array = np.asarray(operand)
    if isinstance(operand, np.ndarray) and array.dtype.kind == "f" and array.dtype != np.float32:
        raise NoRuleError(f"computes in {array.dtype.name}")
    return array


def refuse_other_type(name: str) -> None:
    """For the result of a cast."""
    if name != "float32":
        raise UnsupportedError(f"it computes in {name}, and proofs are of float32")


def arithmetic(builder: Builder, kind: str, first: Any, second: Any, sizes: Sizes) -> Value:
    """`add`, `subtract`, `multiply`, `divide`, `maximum` or `minimum`, with a constant or not."""
    if kind == "subtract" and isinstance(second, Value):
        kind, second = "add", builder.scaled(second, -1.0)
    if not isinstance(first, Value) and kind != "divide":
        first, second = second, first
    if kind == "add" and isinstance(second, Value):
        return builder.add(first, second)
    other = constant(second).astype(np.float64)
    if kind in ("add", "subtract"):
        return builder.scaled(first, 1.0, other if kind == "add" else -other, sizes.of(second))
    if kind in ("multiply", "divide"):
        with np.errstate(divide="ignore"):  # The prover refuses weights that are not finite.
            return builder.scaled(first, other if kind == "multiply" else 1 / other)
    return builder.clipped(first, **{"low" if kind == "maximum" else "high": other})


def normalised(
    builder: Builder, value: Value, axis: int, statistics: Sequence[Any], epsilon: float
) -> Value:
    """Batch norm along an axis, by its gain, offset, mean and variance."""
    along = [-1, *[1] * (value.places.ndim - 1 - axis % value.places.ndim)]
    gain, offset, mean, variance = (
        np.asarray(constant(part), np.float64).reshape(along) for part in statistics
    )
    scale = gain / np.sqrt(variance + epsilon)
    return builder.scaled(value, scale, offset - mean * scale, abs(offset) + abs(mean * scale))


def convolved_channels_first(
    builder: Builder, value: Value, weights: Any, bias: Any, *settings: Any
) -> Value:
    """Of [N, C, H, W], with weights [filters, C / groups, height, width]."""
    if constant(weights).ndim != 4:
        raise NoRuleError("is not two-dimensional")
    result = builder.convolved(
        builder.transposed(value, *TO_LAST), weights.transpose(2, 3, 1, 0), *settings
    )
    return builder.transposed(
        result if bias is None else builder.scaled(result, 1.0, constant(bias)), *TO_FIRST
    )


def pooled_channels_first(
    builder: Builder, value: Value, pool: Pooling, rounds_up: bool, counts_padding: bool
) -> Value:
    """Of [N, C, H, W]. If it `rounds_up`, a last window that starts inside may overhang."""

    def ends(side: int, size: int, stride: int, padding: Pair) -> Pair:
        short = -(side + sum(padding) - size) % stride if rounds_up else 0
        is_outside = padding[1] + short >= size
        return padding[0], padding[1] + (0 if is_outside else short)

    if value.places.ndim != 4:
        raise NoRuleError("is not two-dimensional")
    down, across = map(ends, value.places.shape[2:], pool.size, pool.strides, pool.padding)
    counted: Padding = pool.padding if counts_padding else ((0, 0), (0, 0))
    last = builder.transposed(value, *TO_LAST)
    return builder.transposed(
        builder.pooled(last, pool._replace(padding=(down, across)), counted), *TO_FIRST
    )
