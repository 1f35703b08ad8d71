"""What the readers of all libraries have in common: attributes, arithmetic and refusals."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.proofs.program import Padding, Pair, Pooling, UnsupportedError
from tf_crobust.proofs.readers.builder import NO_PADDING, Builder, NoRuleError, Value

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Attributes:
    """The attributes of an op, which remember whether its rule has read them.

    A rule is written for the library's defaults, so it must read only those that differ.
    """

    def __init__(self, given: dict[str, Any], defaults: Any) -> None:
        self._values = defaults | given
        self.unread = {n for n in given if not np.array_equal(given[n], defaults.get(n))}

    def get(self, name: str, otherwise: Any = None) -> Any:
        """Its value, which the rule then has to honour."""
        self.unread.discard(name)
        return otherwise if self._values.get(name) is None else self._values[name]

    def one_of(self, name: str, *known: Any) -> Any:
        """Its value, which must be one of those that the rule knows."""
        if (value := self.get(name)) not in known:
            raise NoRuleError(f"has no rule where its {name} is {value}")
        return value

    def ignore(self, *names: str) -> None:
        """For those that cannot change the result."""
        self.unread -= set(names)

    def delegate(self) -> None:
        """For an op that the library itself runs, with all its attributes."""
        self.unread.clear()


@contextlib.contextmanager
def applying_rule(kind: str, name: str, attributes: Attributes) -> Iterator[Attributes]:
    """Refuses the op by name if it has no rule, or if its rule leaves an attribute unread."""
    try:
        yield attributes
        if attributes.unread:
            raise NoRuleError(f"has no rule for its {', '.join(sorted(attributes.unread))}")
    except NoRuleError as error:
        cause = error.args[0] if error.args else "has no rule"
        raise UnsupportedError(f"its op {name} ({kind}) {cause}") from None


def operands(values: dict[str, Any], names: Iterable[str]) -> list[Any]:
    """The values of these names, each of which a rule must have given."""
    try:
        return [values[name] for name in names]
    except KeyError as error:
        raise UnsupportedError(f"it reads {error}, an output that has no rule") from None


def constant(operand: Any) -> np.ndarray:
    """An operand that must not depend on the pixels."""
    if isinstance(operand, Value):
        raise NoRuleError("has a second operand that depends on the pixels")
    array = np.asarray(operand)
    if isinstance(operand, np.ndarray) and array.dtype.kind == "f" and array.dtype != np.float32:
        raise NoRuleError(f"computes in {array.dtype.name}")
    return array


def refuse_other_type(name: str) -> None:
    """Refuses a tensor of any type but float32."""
    if name != "float32":
        raise UnsupportedError(f"it computes in {name}, and proofs are of float32")


def arithmetic(builder: Builder, kind: str, first: Any, second: Any) -> Value:
    """`add`, `sub`, `mul`, `div`, `max` or `min`, with a constant or not."""
    if kind == "sub" and isinstance(second, Value):
        kind, second = "add", builder.scaled(second, -1.0)
    if not isinstance(first, Value) and kind != "div":
        first, second = second, first
    if kind == "add" and isinstance(second, Value):
        return builder.add(first, second)
    other = constant(second).astype(np.float64)
    if kind in ("add", "sub"):
        offset = other if kind == "add" else -other
        return builder.scaled(first, 1.0, offset, builder.magnitudes.of(second))
    if kind in ("mul", "div"):
        with np.errstate(divide="ignore"):  # The prover refuses weights that are not finite.
            return builder.scaled(first, other if kind == "mul" else 1 / other)
    return builder.clipped(first, **{"low" if kind == "max" else "high": other})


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
    """A convolution of [N, C, H, W], with weights [filters, C / groups, height, width]."""
    last = builder.transposed(value, *TO_LAST)
    result = builder.convolved(last, constant(weights).transpose(2, 3, 1, 0), *settings)
    result = result if bias is None else builder.scaled(result, 1.0, constant(bias))
    return builder.transposed(result, *TO_FIRST)


def pooled_channels_first(
    builder: Builder, value: Value, pool: Pooling, rounds_up: bool, counts_padding: bool
) -> Value:
    """Pools [N, C, H, W]. If it `rounds_up`, a last window that starts inside may overhang."""

    def ends(side: int, size: int, stride: int, padding: Pair) -> Pair:
        short = -(side + sum(padding) - size) % stride if rounds_up else 0
        is_outside = padding[1] + short >= size
        return padding[0], padding[1] + (0 if is_outside else short)

    last = builder.transposed(value, *TO_LAST)
    down, across = map(ends, value.places.shape[2:], pool.size, pool.strides, pool.padding)
    counted = pool.padding if counts_padding else NO_PADDING
    result = builder.pooled(last, pool._replace(padding=(down, across)), counted)
    return builder.transposed(result, *TO_FIRST)


def same_totals(sides: Sequence[int], size: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """The padding on each axis that leaves one output a stride. Long strides make it negative."""
    return np.subtract(size, 1) - np.subtract(sides, 1) % strides


def halved(totals: np.ndarray) -> Padding:
    """Padding of these totals or of none, with the odd pixel at the end."""
    down, across = ((total // 2, total - total // 2) for total in totals.clip(0).tolist())
    return down, across
