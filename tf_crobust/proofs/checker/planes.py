"""The checker's own planes at each node of a program, in float64.

Planes are an array [2, 1 + P, N, units]: for the lower one and the upper one, its value at the
centre of each of N boxes, and then its slope in each parameter's δ, which runs from −1 to 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs import rounding
from tf_crobust.proofs.checker.steps import AffineMap, MaxPool, PiecewiseLinear, step_of
from tf_crobust.proofs.program import FORWARD_RAMP, RAMP_GAIN, Program


class Inputs(NamedTuple):
    """They lie between `planes`. For noise in ℓ2, they also lie within `radius` of `noiseless`."""

    planes: np.ndarray
    noiseless: np.ndarray | None = None
    radius: float = 0.0


def spans(planes: np.ndarray) -> np.ndarray:
    """The least and the greatest value of each of these planes [..., 1 + P, N, units]."""
    centre, reach = planes[..., 0, :, :], abs(planes[..., 1:, :, :]).sum(axis=-3)
    return np.array([centre - reach, centre + reach])


def extremes(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value between two planes."""
    (low, high), (below, above) = (
        planes[:, 0],
        abs(planes[:, 1:]).sum(axis=1) if planes.shape[1] > 1 else (0, 0),
    )
    return low - below, high + above


def sizes(planes: np.ndarray) -> np.ndarray:
    """The greatest size of a value between two planes."""
    low, high = extremes(planes)
    return np.maximum(-low, high)


def blended(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """On each side, mostly the plane that is the tighter at the centre. Any blend is sound."""
    change = (
        np.pad(
            second, [(0, 0), (0, first.shape[1] - second.shape[1])] + [(0, 0)] * (first.ndim - 2)
        )
        - first
    )
    gains, tilt = np.array([change[0, 0], -change[1, 0]]), abs(change[:, 1:]).sum(axis=1)
    return first + change * np.clip(0.5 + RAMP_GAIN / 2 * gains / (tilt + 1e-300), 0, 1)[:, None]


def share_above(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The share of each range that lies above zero."""
    return np.clip(high, 0, width := high - low + 1e-300) / width


def lean(low: np.ndarray, high: np.ndarray, ramp: float) -> np.ndarray:
    """From 0 to 1: the usual slope of a ReLU's lower line over each range."""
    return np.clip(RAMP_GAIN * share_above(low, high) - ramp, 0, 1)


def pool_blend(step: MaxPool, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shares [N, size, outputs] of each window, and how far its maximum can exceed their blend.

    Args:
        low: the lower plane of the inputs, and `high` the upper one.
    """
    windows, common = np.array([low, high])[..., step.windows], 0.0
    for _ in range(1 + (len(low) > 1)):
        # Taking the same plane from all of a window changes neither which is greatest nor the gap.
        reach = abs(windows[:, 1:] - common).sum(axis=1)
        least, most = windows[0, 0] - reach[0], windows[1, 0] + reach[1]
        floor = least.max(axis=1, keepdims=True)
        shares = (most - floor + 1e-20) * ((most >= floor) & step.is_inside)
        shares /= shares.sum(axis=1, keepdims=True)
        common = (windows[:, 1:].mean(axis=0) * shares).sum(axis=2, keepdims=True)
    tops = np.where(step.is_inside, most - shares * (most - least), -np.inf)
    return shares, tops.max(axis=1) - (shares * least).sum(axis=1)


class PlanarNetwork:
    """The steps of a program with single kinks, and the room that each leaves for its rounding."""

    def __init__(self, program: Program) -> None:
        self.program = program = program.with_single_kinks()
        self.first_units = program.first_units()
        self.steps = {
            place: (step_of(node, program.nodes[node.sources[0]].shape), node.sources)
            for place, node in enumerate(program.nodes[1:], 1)
        }
        self.shares = [rounding.worst_share(count) for count in rounding.roundings(program)]
        self._floors = {
            place: self.shares[place] * step.offset_size
            + rounding.TINY
            / 2
            * bool(self.shares[place])
            * (1 + step.times_sizes(np.ones((1, step.inputs))))
            for place, (step, _) in self.steps.items()
            if isinstance(step, AffineMap)
        }

    def planes(
        self, inputs: Inputs, refine: Callable[[list[np.ndarray]], None] | None = None
    ) -> list[np.ndarray]:
        """Those of every node. `refine` may tighten each node's, while it is the last so far."""
        found = [inputs.planes]
        noiseless = (
            {}
            if inputs.noiseless is None
            else {0: (inputs.noiseless, np.ones_like(found[0][0, 0, :1]))}
        )
        for place, (step, sources) in self.steps.items():
            given = self.read_by(place, found)
            if isinstance(step, AffineMap):
                size = sizes(given) if self.shares[place] else 0.0
                found.append(self._affine(place, given, size))
                if len(sources) == 1 and sources[0] in noiseless:
                    centres, gains = noiseless[sources[0]]
                    centres, gains = self._affine(place, centres, size), step.times_squares(gains)
                    if step.keeps_apart:
                        noiseless[place] = centres, gains
                    elif self.shares[place]:
                        found[-1] = blended(
                            found[-1], _widened(centres, inputs.radius * np.sqrt(gains))
                        )
            elif isinstance(step, PiecewiseLinear):
                found.append(_widened(_rectified(step, given), self.error(place, given)))
            else:
                found.append(
                    np.array([_pooled(step, plane, side) for side, plane in enumerate(given)])
                )
            if refine:
                refine(found)
        return found

    def read_by(self, place: int, found: list[np.ndarray]) -> np.ndarray:
        """The joined planes of a node's sources."""
        parts = [found[source] for source in self.steps[place][1]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def error(self, place: int, given: np.ndarray) -> Any:
        """How far the model's rounding may move each output of a step that reads these planes."""
        if not (share := self.shares[place]):
            return 0.0
        step, size = self.steps[place][0], sizes(given)
        if isinstance(step, AffineMap):
            return share * step.times_sizes(size) + self._floors[place]
        return share * size + rounding.TINY / 2

    def margins(self, found: list[np.ndarray], functions: np.ndarray) -> np.ndarray:
        """[N, functions]: bounds on functions of the scores, with a last linear step folded in."""
        last, planes, constant = len(self.steps), found[-1], 0.0
        if isinstance(step := self.steps.get(last, [None])[0], AffineMap):
            planes = self.read_by(last, found)
            error = self.error(last, planes) + 0 * found[-1][0, 0]
            constant = (functions * step.offset).sum(axis=1) + error @ abs(functions).T
            functions = step.times_transpose(functions)
        return (
            spans(planes[1] @ functions.clip(min=0).T + planes[0] @ functions.clip(max=0).T)[1]
            + constant
        )

    def _affine(self, place: int, given: np.ndarray, size: Any) -> np.ndarray:
        step, (low, high) = self.steps[place][0], given
        assert isinstance(step, AffineMap)
        widths = high - low
        widths[0] += 2 * self.shares[place] * size
        middle, radius = (
            times(part.reshape(-1, part.shape[-1])).reshape(*part.shape[:2], -1) / 2
            for times, part in ((step.times, low + high), (step.times_sizes, widths))
        )
        middle[0] += step.offset
        radius[0] += self._floors[place]
        return np.array([middle - radius, middle + radius])


def _widened(planes: np.ndarray, slack: Any) -> np.ndarray:
    planes[0, 0] -= slack
    planes[1, 0] += slack
    return planes


def _rectified(step: PiecewiseLinear, given: np.ndarray) -> np.ndarray:
    """A ReLU rises, so the lower plane takes a line below it and the upper plane its chord."""
    if given.shape[1] == 1:
        return step(given)
    low, high = spans(given)
    shares = np.array([lean(low[0], high[0], FORWARD_RAMP), share_above(low[1], high[1])])
    slopes = step.leak + (1 - step.leak) * shares
    planes = given * slopes[:, None]
    planes[1, 0] += step.lift(slopes[1], low[1], high[1])
    return planes


def _pooled(step: MaxPool, plane: np.ndarray, is_upper: int) -> np.ndarray:
    shares, gap = pool_blend(step, plane, plane)
    result = (plane[..., step.windows] * shares).sum(axis=2)
    result[0] += is_upper * gap
    return result
