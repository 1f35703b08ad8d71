"""A program's operations, and the bounds that they carry forward from a batch of cells."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs import rounding
from tf_crobust.proofs.program import SIGMOID_LIMIT, SIGMOID_SCALE, Dense, Program, Rectifier
from tf_crobust.proofs.prover import operations
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.operations import (
    Affine,
    Lines,
    Maximum,
    Rearranged,
    Rectified,
    Scaled,
)
from tf_crobust.proofs.prover.planes import OWN_ROUNDINGS, Planes, tighter

# A batch holds about so many values of the widest node, which stay in the processor's cache.
_VALUES_AT_ONCE, _MOST_AT_ONCE = 1 << 21, 128
# Each open unit takes two passes back, so no budget would do for many more than this.
_MOST_REFINED_UNITS = 1 << 18


class Region(NamedTuple):
    """The inputs within `bounds`. For noise in ℓ2, they also lie within `radius` of `centres`."""

    bounds: Planes
    centres: Planes | None = None
    radius: float = 0.0

    def take(self, cells: Any) -> "Region":
        """That of some cells."""
        return Region(
            self.bounds.take(cells), self.centres and self.centres.take(cells), self.radius
        )

    def farthest(self, slopes: np.ndarray) -> np.ndarray:
        """At a single transform: an input that lies far along each of these slopes [..., N]."""
        low, high = self.bounds.ends[:, 0]
        if not self.centres:
            return np.asarray(np.where(slopes > 0, high, low))
        lengths = (
            np.sqrt(np.square(slopes).reshape(-1, slopes.shape[-1]).sum(axis=0)) + rounding.TINY
        )
        return np.clip(self.centres.ends[1, 0] + self.radius * (slopes / lengths), low, high)


class BoundedNetwork:
    """The operations of a program with single kinks.

    Attributes:
        cost: of one pass, in products.
        refinable: the nodes whose bounds a pass back can tighten, each with the node that needs it.
        batch: how many passes to run side by side.
    """

    def __init__(self, program: Program) -> None:
        self._given, self.program = program, program.with_single_kinks()
        nodes, counts = self.program.nodes, rounding.roundings(self.program)
        self.operations = {
            place: operations.operation_of(node, nodes[node.sources[0]].shape, counts[place])
            for place, node in enumerate(nodes[1:], 1)
        }
        self.cost = max(1, sum(operation.cost for operation in self.operations.values()))
        self.first_units = self.program.first_units()
        widest = int(np.diff(self.first_units).max())
        self.batch = min(max(_VALUES_AT_ONCE // widest, 1), _MOST_AT_ONCE)
        self.refinable, mixings = dict[int, int](), [0]
        for place, operation in self.operations.items():
            source, *others = nodes[place].sources
            keeps_apart = isinstance(operation, Scaled | Rearranged | Rectified) or (
                isinstance(nodes[place].step, Dense) and nodes[source].shape[-1] == 1
            )
            mixings.append(sum(mixings[each] for each in (source, *others)) + (not keeps_apart))
            # Planes pass the first weights without loss.
            if isinstance(operation, Rectified | Maximum) and mixings[source] > 1:
                self.refinable.setdefault(source, place)
        units = np.diff(self.first_units)[[*self.refinable]].sum()
        self.is_too_large_to_refine = units > _MOST_REFINED_UNITS

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The scores [classes, N] of inputs [..., N], with no slack."""
        values = [inputs]
        for place, operation in self.operations.items():
            values.append(operation(*(values[i] for i in self.program.nodes[place].sources)))
        return values[-1]

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """The model's own logits [N, classes] of inputs [N, ...], with none of them clipped."""
        inputs = np.moveaxis(np.asarray(inputs, np.float32), 0, -1)
        if not self._given.sigmoid_clip:
            return self(inputs).T
        return self._unclipped(inputs).T / SIGMOID_SCALE - SIGMOID_LIMIT

    @functools.cached_property
    def _unclipped(self) -> "BoundedNetwork":
        nodes, clip = [*self._given.nodes], self._given.sigmoid_clip
        assert clip
        nodes[clip] = nodes[clip]._replace(step=Rectifier(leak=1))
        return BoundedNetwork(Program(nodes))


class Propagation:
    """The planes at every node of a network, for a batch of cells.

    Args:
        refine: may tighten the planes of a node, before any other node reads them.
    """

    def __init__(
        self,
        network: BoundedNetwork,
        inputs: Region,
        budget: Budget,
        refine: Callable[["Propagation", int], None] | None = None,
    ) -> None:
        self.network, self.inputs, self.budget = network, inputs, budget
        self.planes, self._lines = [inputs.bounds], dict[int, Lines]()
        _, parts, *shape, self.count = self.planes[0].ends.shape
        # For a node that is still pixelwise: its planes without the noise, and each squared gain.
        self._noiseless = {0: (inputs.centres, np.ones((*shape, 1), np.float32))}
        budget.spend(2 * parts * self.count)
        for place, operation in network.operations.items():
            self.planes.append(operation.forward(*self._sources(place)))
            if inputs.centres and network.program.nodes[place].sources[0] in self._noiseless:
                self._tighten_by_norm(place)
            if refine and place in network.refinable:
                refine(self, place)

    def lines(self, place: int) -> Lines:
        """Linear bounds on a node, in terms of its sources."""
        if place not in self._lines:
            operation = self.network.operations[place]
            self.budget.spend(self.count * operation.cost / self.network.cost)
            self._lines[place] = operation.lines(*self._sources(place))
        return self._lines[place]

    def margins(self, label: int) -> np.ndarray:
        """[classes, N]: bounds on each score less the label's. A last dense layer is folded in."""
        nodes = self.network.program.nodes
        if not isinstance(nodes[-1].step, Dense):
            middle, radius = (planes := self.planes[-1]).middle_and_radius()
            middle, radius = middle - middle[:, label, None], radius + radius[:, label, None]
            slack = rounding.worst_share(OWN_ROUNDINGS) * planes.size
        else:
            head, (planes,) = self.network.operations[len(nodes) - 1], self._sources(len(nodes) - 1)
            assert isinstance(head, Affine)
            weights = head.weights - head.weights[:, label, None]
            middle, radius = planes.middle_and_radius()
            middle, radius = head.product(middle, weights), head.product(radius, abs(weights))
            middle[0] += head.offset - head.offset[label]
            # The model sums over the weights of one class, and this over those of two.
            share = head.share * (1 + (np.count_nonzero(head.weights) < weights.size))
            slack = share * head.product(planes.size, head.sizes) + head.slack
        if len(radius) > 1:
            radius[0] *= 1 + rounding.CUSHION
        ends = middle + radius
        return ends[0] + abs(ends[1:]).sum(axis=0) + slack + slack[label]

    def _sources(self, place: int) -> list[Planes]:
        return [self.planes[source] for source in self.network.program.nodes[place].sources]

    def _tighten_by_norm(self, place: int) -> None:
        """The first weights act on a ball by their own ℓ2 length."""
        operation = self.network.operations[place]
        source = self.network.program.nodes[place].sources[0]
        centres, gains = self._noiseless[source]
        assert centres
        if isinstance(operation, Rearranged) and operation.copies == 1:
            self._noiseless[place] = operation.forward(centres), operation(gains)
        if not isinstance(operation, Affine):
            return
        # The model rounds the noisy values, which are larger than the noiseless ones.
        error = operation.share * operation.product(self.planes[source].size, operation.sizes)
        centres = operation.forward(centres).widened(error)
        gains = operation.product(gains, operation.sizes**2) * (1 + operation.share)
        if isinstance(operation, Scaled):
            self._noiseless[place] = centres, gains
            return
        noise = self.inputs.radius * np.sqrt(gains + rounding.TINY) * (1 + operation.share)
        self.planes[place] = tighter(self.planes[place], centres.widened(noise))
