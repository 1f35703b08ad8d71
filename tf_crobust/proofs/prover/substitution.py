"""Back-substitution: bounds on linear functions of a node, by carrying them back to the input.

This is CROWN (Zhang et al., 2018), with the free slopes of α-CROWN (Xu et al., 2021) and the
multipliers of β-CROWN (Wang et al., 2021).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs.program import LEANING_RAMP
from tf_crobust.proofs.prover.network import Propagation
from tf_crobust.proofs.prover.operations import (
    Lines,
    Maximum,
    Operation,
    Rearranged,
    Rectified,
    dot,
    dot_share,
    leaning,
)
from tf_crobust.proofs.prover.planes import OWN_ROUNDINGS, Planes
from tf_crobust.proofs.prover.sliding import Crop
from tf_crobust.proofs.rounding import CUSHION, TINY, worst_share

# Above this share of open units, picking them out costs more than it saves.
_MOSTLY_OPEN = 0.6
# A call costs about as much as this many passes, however few it makes.
_FEWEST_PASSES = 8


class Splits(NamedTuple):
    """Each of N functions is bounded only where D units have certain signs. All are [D, N].

    Args:
        places: of the units, among the open ones.
        signs: 1 where the unit's input is at least zero, and −1 where it is at most zero.
        multipliers: of those conditions, none below zero.
    """

    places: np.ndarray
    signs: np.ndarray
    multipliers: np.ndarray

    def within(self, span: slice) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        """Of those in a span of the open units: where they lie, their signs and multipliers."""
        found = np.nonzero((self.places >= span.start) & (self.places < span.stop))
        at = self.places[found] - span.start, found[1]
        return at, (self.signs[found], self.multipliers[found])


class _Step(NamedTuple):
    """A node's part that a function depends on. For a ReLU, `own` is its span of the open units."""

    place: int
    operation: Operation
    lines: Lines
    reads: Crop
    units: Any = None
    own: slice = slice(0)


class Substitution:
    """For functions of a crop of one node, with coefficients [..., N].

    Args:
        cells: a cell for each function. By default there is one for each, or one for them all.
        ramp: decides the usual lower lines.

    Attributes:
        units: [U], the numbers of the ReLUs' units whose sign may be open.
        slopes: [U, 1 or N], the share of the way from its leak to 1 of each one's usual lower line.
        lifts: likewise, how far above zero its upper line passes.
        coefficients: [U, N], on their outputs, in the last call of `bound`. `falling` keeps those
            that took the lower line, and `on_input` has those that reached the input.
    """

    def __init__(
        self,
        found: Propagation,
        place: int,
        crop: Crop | None = None,
        cells: Any = None,
        ramp: float = LEANING_RAMP,
    ) -> None:
        self._found, self._nodes, self._steps = found, found.network.program.nodes, list[_Step]()
        self._crops, self._cost, self._cells = {place: crop or self._whole(place)}, 0.0, cells
        self._place, self._seen = place, dict[int, np.ndarray]()
        none = np.zeros((0, found.count if cells is None else len(cells)), np.float32)
        parts: list[Any] = [(np.zeros(0, int), none, none, none, none)]
        for node in range(place, 0, -1):
            if node in self._crops:
                self._steps.append(step := self._step(node))
                if isinstance(step.operation, Rectified):
                    parts.append(self._open_units(sum(len(part[0]) for part in parts)))
        self.units, above, self.lifts, self._gains, self._errors = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.slopes = leaning(above, ramp)
        bounds, centres, self._radius = found.inputs if cells is None else found.inputs.take(cells)
        self._inputs = [self._cropped(planes) for planes in (bounds, centres) if planes]

    def bound(
        self, functions: np.ndarray, slopes: np.ndarray | None = None, splits: Splits | None = None
    ) -> np.ndarray:
        """[1 + P, N] in float64: a plane above each function. Any slopes from 0 to 1 are sound."""
        count = functions.shape[-1]
        self._found.budget.spend(self._cost * max(count, _FEWEST_PASSES))
        self._slopes, self._splits = self.slopes if slopes is None else slopes, splits
        self.coefficients, self.falling = np.empty((2, len(self.units), count), np.float32)
        pending, constant = {self._place: functions}, np.zeros(count)
        for step in self._steps:
            self._seen[step.place] = a = pending.pop(step.place)
            place, operation, lines, reads = step[:4]
            constant += dot(abs(a), lines.error) * (1 + 2 * dot_share(operation.shape))
            carried = np.ascontiguousarray(operation.transposed(a, lines.gains))
            if step.units is not None:
                constant += self._through_open_units(step, a, carried)
            elif lines.offset is not None:
                constant += dot(a, lines.offset)
            for source in self._nodes[place].sources:
                part = self._embedded(carried, reads, source)
                pending[source] = pending[source] + part if source in pending else part
        if splits:
            constant += (splits.multipliers * self._errors[splits.places, 0]).sum(axis=0)
        if self._place == len(self._nodes) - 1 and len(self.units):
            # Stored slopes are the checker's too, so only the usual ones can differ.
            differing = (
                abs(self.coefficients) if slopes is None else self.coefficients - self.falling
            )
            constant += CUSHION * dot(differing, self.lifts)
        self.on_input = a = pending[0]
        sizes = abs(a)
        planes = [
            np.array([dot(a, m) + dot(sizes, r) for m, r in zip(*each, strict=True)])
            for each in self._inputs
        ]
        self._plane = planes[0]
        if len(planes) > 1:
            self._length = np.sqrt(np.square(a, dtype=np.float64).reshape(-1, count).sum(axis=0))
            planes[1][0] += self._radius * self._length
            self._is_on_ball = highest(planes[1]) < highest(planes[0])
            self._plane = np.where(self._is_on_ball, *planes[::-1])
        return self._plane + constant * (np.arange(len(self._plane)) == 0)[:, None]

    def corner(self) -> np.ndarray:
        """The input [..., N] at which the last bound is reached."""
        delta, a = np.sign(self._plane[1:], dtype=np.float32, casting="unsafe"), self.on_input

        def at(plane: np.ndarray) -> np.ndarray:
            return sum((slope * d for slope, d in zip(plane[1:], delta, strict=True)), plane[0])

        (middle, radius), *ball = self._inputs
        inputs = at(middle) + np.sign(a) * at(radius)
        if ball:
            noise = a * np.float32(self._radius / np.maximum(self._length, 1e-30))
            inputs = np.where(self._is_on_ball, at(ball[0][0]) + noise, inputs)
        return inputs

    def unit_inputs(self) -> np.ndarray:
        """[U, N]: what the open units take at the corner, if each follows the line that it got.

        The bound's gradient in a slope or a multiplier is proportional to this.
        """
        values, found = {0: self.corner()}, np.empty_like(self.falling)
        self._found.budget.spend(self._cost * max(found.shape[1], _FEWEST_PASSES))
        for place, operation, lines, reads, units, own in reversed(self._steps):
            first, *others = (
                values[source][_within(reads, self._crops[source])]
                for source in self._nodes[place].sources
            )
            given = sum(others, first)
            values[place] = value = np.ascontiguousarray(operation.linear(given, lines.gains))
            if isinstance(operation, Rectified):
                found[own] = inputs = _flat(given)[units]
                lower, upper = operation.slope(self._slopes[own]) * inputs, _flat(value)[units]
                if self._splits:
                    at, (signs, _) = self._splits.within(own)
                    lower[at] = operation.slope(signs.clip(0)) * inputs[at]
                upper += self.lifts[own]
                lower -= upper
                lower *= self.falling[own] != 0
                _flat(value)[units] = upper + lower
            elif isinstance(operation, Maximum):
                value += 2 * lines.offset * (self._seen[place] > 0)
            elif lines.offset is not None:
                value += lines.offset
        return found

    def blame(self) -> np.ndarray:
        """[P, N]: what the ReLUs' lines cost the last bound, shared by their inputs' slopes."""
        shares = np.zeros((len(self._plane) - 1, self._plane.shape[1]))
        for place, _, lines, _, units, _ in self._steps:
            if units is not None:
                slopes = self._found.planes[self._nodes[place].sources[0]].ends[1, 1:]
                slopes = slopes[:, *self._crops[place]]
                slopes = abs(slopes if self._cells is None else slopes.take(self._cells, -1))
                loss = abs(self._seen[place]) * lines.offset / (slopes.sum(axis=0) + TINY)
                shares += [dot(loss, slope) for slope in slopes]
        return shares

    def _whole(self, place: int) -> Crop:
        shape = self._nodes[place].shape
        return tuple(slice(0, side) for side in shape[:2]) if len(shape) == 3 else ()

    def _step(self, place: int) -> _Step:
        network, sources = self._found.network, self._nodes[place].sources
        operation, whole = network.operations[place], self._whole(place)
        if isinstance(operation, Rearranged):
            reads = self._whole(sources[0])
        else:
            operation, reads = operation.cropped(self._crops[place])
        for source in sources:
            known = self._crops.get(source, reads)
            if isinstance(network.operations.get(source), Rearranged):
                known = self._whole(source)
            self._crops[source] = tuple(
                slice(min(a.start, b.start), max(a.stop, b.stop))
                for a, b in zip(known, reads, strict=True)
            )
        share = math.prod(_sides(self._crops[place])) / math.prod(_sides(whole))
        self._cost += share * operation.cost / network.cost
        lines = self._found.lines(place).take(self._crops[place])
        lines = lines if self._cells is None else lines.of_cells(self._cells)
        return _Step(place, operation, lines, reads)

    def _open_units(self, start: int) -> tuple[np.ndarray, ...]:
        """Of the last step, which it completes."""
        step = self._steps[-1]
        is_open = _flat(step.lines.offset > 0).any(axis=1)
        is_batch = step.lines.offset.shape[-1] > 1
        units = (
            slice(None) if is_batch and is_open.mean() > _MOSTLY_OPEN else np.flatnonzero(is_open)
        )
        numbers = np.arange(*self._found.network.first_units[step.place : step.place + 2])
        numbers = numbers.reshape(step.operation.shape)[self._crops[step.place]].ravel()[units]
        self._steps[-1] = step._replace(units=units, own=slice(start, start + len(numbers)))
        lifts, errors, gains, above = (_flat(part)[units] for part in step.lines)
        return numbers, above, lifts, gains, errors

    def _through_open_units(self, step: _Step, a: np.ndarray, carried: np.ndarray) -> Any:
        """Mends `carried` where a unit has no single slope, and returns what the lifts add."""
        own, operation = step.own, step.operation
        assert isinstance(operation, Rectified)
        self.coefficients[own] = a = _flat(a)[step.units]
        falling = np.minimum(a, 0, out=self.falling[own])
        if self._splits:
            # A split unit follows one line through zero, so nothing lifts it.
            at, (signs, multipliers) = self._splits.within(own)
            falling[at] = a[at]
        rising, slopes = a - falling, operation.slope(self._slopes[own])
        mended = rising * self._gains[own] + falling * slopes
        if self._splits:
            mended[at] = a[at] * operation.slope(signs.clip(0)) + signs * multipliers
        _flat(carried)[step.units] = mended
        return dot(rising, self.lifts[own]) * (1 + worst_share(len(a) + 2)) if len(a) else 0.0

    def _embedded(self, part: np.ndarray, reads: Crop, source: int) -> np.ndarray:
        if reads == (crop := self._crops[source]):
            return part
        whole = np.zeros((*_sides(crop), *part.shape[2:]), np.float32)
        whole[_within(reads, crop)] = part
        return whole

    def _cropped(self, planes: Planes) -> tuple[np.ndarray, np.ndarray]:
        planes = Planes(planes.ends[:, :, *self._crops[0]])
        middle, radius = planes.middle_and_radius()
        radius[0] += (dot_share(self._nodes[0].shape) + worst_share(OWN_ROUNDINGS)) * planes.size
        return middle, radius


def highest(planes: np.ndarray) -> np.ndarray:
    """The most that each of these planes [1 + P, N] reaches in its cell."""
    return planes[0] + abs(planes[1:]).sum(axis=0)


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def _sides(crop: Crop) -> list[int]:
    return [part.stop - part.start for part in crop]


def _within(part: Crop, crop: Crop) -> Crop:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, crop, strict=True)
    )
