"""Bound a model's worst margin over boxes of inputs, by each method."""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import Certificate, Method
from tf_crobust.proofs.program import FLAT_RAMP, LEANING_RAMP, Program, UnsupportedError
from tf_crobust.proofs.prover import regions
from tf_crobust.proofs.prover.branching import Branching
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.network import BoundedNetwork, Propagation, Region
from tf_crobust.proofs.prover.planes import Planes
from tf_crobust.proofs.prover.refinement import Refinement
from tf_crobust.proofs.prover.regions import Boxes
from tf_crobust.proofs.prover.slopes import in_levels
from tf_crobust.proofs.prover.substitution import Substitution, highest
from tf_crobust.proofs.rounding import MARGIN_SLACK
from tf_crobust.threat.model import NORM_BY_NAME

# Sums of bounds below this size still fit in a float32.
_OVERFLOWING = 1e30
# Under this noise, the intervals of a network that was trained on them grow at most so many times
# as fast as its margin. Those of others grow tens or thousands of times as fast.
_TRIAL_NOISE, _TIGHT = 1e-3, 5
# Once fewer than this share of a batch need a further pass back, they are picked out.
_FEW_LEFT = 0.6
# Splitting units seldom takes away more than this share of what their upper lines add to a bound.
_CLOSABLE = 0.6
# At a single transform it is tried unless the bound fails by so many times the margin there.
_HOPELESS = 10
# A climb from the corners of failed bounds takes the highest few, and so many steps.
_CLIMBERS, _CLIMBING_STEPS = 8, 8


class BreakFoundError(Exception):
    """The network errs at an input within a box, so no bound on it can hold."""

    def __init__(self, inputs: np.ndarray) -> None:
        self.inputs = inputs


class Bounds(NamedTuple):
    """What planes and lines gave for B boxes. A margin below 0 proves the claim there.

    Args:
        margins: [B], and `forward` the same without any pass back.
        blame: [P, B], what each sloped parameter cost the worst rival's pass back, or zeros.
    """

    margins: np.ndarray
    forward: np.ndarray
    blame: np.ndarray


class Refined(NamedTuple):
    """What refining and splitting gave for one box.

    Args:
        cost: the passes before any split.
        certificate: the proof, if there is one.
        is_hopeless: whether it failed for another reason than its allowance.
    """

    cost: float
    certificate: Certificate | None = None
    is_hopeless: bool = False


class Prover:
    """Bounds for one program. It keeps no state, so several threads may share it."""

    def __init__(self, program: Program) -> None:
        self.program, self.network = program, BoundedNetwork(program)
        # If the intervals over all images are finite, those of no narrower box can overflow.
        with np.errstate(all="ignore"):
            widest = self._around(np.full((*program.nodes[0].shape, 1), 0.5), 0.5, Budget())
            sizes = [*(planes.size for planes in widest.planes), abs(widest.margins(0))]
        if not all((size < _OVERFLOWING).all() for size in sizes):
            raise UnsupportedError("its weights are not finite, or its intervals overflow")

    def boxes(self, claim: Claim, cells: CellBatch, first_order: bool = True) -> Boxes:
        """The boxes of up to `regions.cells_at_once` cells."""
        return regions.boxes(claim, cells, self.program.window, first_order)

    def logits_at(self, images: np.ndarray) -> np.ndarray:
        """[N, classes] at single images, by which the reading of a model can be checked."""
        return self.network.logits(np.asarray(self._windowed(tf.constant(images))))

    def seconds_per_cell(self) -> float:
        """About what one cell of a budget takes on one of this machine's cores."""
        count, times = max(1, self.network.batch // 4), []
        points = np.random.default_rng(0).random((*self.program.nodes[0].shape, count))
        with threadpool_limits(1), np.errstate(all="ignore"):
            for _ in range(2):  # The first also waits for its memory.
                began = time.thread_time()
                self._around(points, _TRIAL_NOISE, Budget())
                times.append(time.thread_time() - began)
        return min(times) / count

    def worst_corner(self, claim: Claim) -> np.ndarray:
        """The image at the worst of many transforms, with the noise that raises its bound most."""
        images = claim.image[None]
        if claim.space.moves:
            cells = CellBatch.around(claim.space.spread(regions.cells_at_once(claim)))
            images = regions.pixel_ranges(claim, cells)[1]
        margins = self._margins_of(claim, self.logits_at(images.astype(np.float32)).T)
        rival, worst = np.unravel_index(margins.argmax(), margins.shape)
        image = tf.constant(images[worst, None], tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(image)
            inputs = self._windowed(image)
        point = np.moveaxis(inputs.numpy(), 0, -1)
        found = self._scores(self._around(point, claim.epsilon, Budget()))
        found.bound(self._functions(claim)[:, [rival]])
        slope = tape.gradient(inputs, image, tf.constant(np.moveaxis(found.on_input, -1, 0)))
        noise = NORM_BY_NAME[claim.norm].steepest(tf.convert_to_tensor(slope))
        return np.clip(image + claim.epsilon * noise, 0, 1)[0]

    def suits_intervals(self, claim: Claim, budget: Budget) -> bool:
        """Whether intervals grow with a little noise about as slowly as the margin itself does."""
        if self.program.window:  # It serves only networks that are trained on them.
            return True
        point = claim.image[..., None]
        exact, noisy = (self._around(point, noise, budget) for noise in (0.0, _TRIAL_NOISE))
        before, after = (self._worst(claim, found)[:, 0] for found in (exact, noisy))
        scores, rival = self._scores(exact), before.argmax()
        scores.bound(self._functions(claim)[:, [rival]])
        growth = (after[rival] - before[rival]) / _TRIAL_NOISE
        return bool(growth <= _TIGHT * abs(scores.on_input).sum())

    def by_intervals(self, claim: Claim, boxes: Boxes, chosen: Any, budget: Budget) -> np.ndarray:
        """A bound on the worst margin of each chosen box. It proves the claim if it is below 0."""
        parts = [
            self._worst(claim, Propagation(self.network, boxes.take(some, slopes=False), budget))
            for some in self._batches(chosen)
        ]
        return np.concatenate([np.zeros(0), *(part.max(axis=0) for part in parts)])

    def cells_by_intervals(
        self, claim: Claim, cells: CellBatch, budget: Budget, first_order: bool = True
    ) -> np.ndarray:
        """The same for cells, each of which gets the bound of its worst box."""
        parts = [np.zeros(0)]
        for _, some in regions.batches(claim, cells):
            boxes = self.boxes(claim, some, first_order)
            parts.append(boxes.worst_of_cells(self.by_intervals(claim, boxes, boxes.every, budget)))
        return np.concatenate(parts)

    def by_lines(
        self,
        claim: Claim,
        boxes: Boxes,
        chosen: Any,
        budget: Budget,
        method: Method = Method.LEANING_LINES,
        hope: float = np.inf,
    ) -> Bounds:
        """Planes, and then passes back for each box whose planes leave a margin below `hope`."""
        parts = [
            self._by_lines(claim, boxes.take(some), budget, method, hope)
            for some in self._batches(chosen, boxes.parts)
        ]
        return Bounds(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))

    def by_refinement(
        self,
        claim: Claim,
        region: Region,
        budget: Budget,
        allowance: float,
        room: float | None = None,
        steps: int = 0,
    ) -> Refined:
        """Refines one box, and then splits its units for up to `allowance` more passes.

        Args:
            room: for a box at a single transform, by how much its middle holds. It then climbs
                from the corners of bounds that fail, and raises `BreakFoundError` at a break.
            steps: that each refinement takes on its slopes.
        """
        before, refinement = budget.spent, Refinement(steps)
        found = Propagation(self.network, region, budget, refinement)
        margins, enough = self._worst(claim, found)[:, 0], -claim.lead - MARGIN_SLACK
        scores = self._scores(found)
        functions = self._functions(claim)
        closable = np.zeros(len(margins))
        for some in self._batches(np.flatnonzero(margins >= 0)):
            bounds = highest(scores.bound(functions[:, some])) - enough
            margins[some] = np.fmin(margins[some], bounds)
            closable[some] = _CLOSABLE * scores.lifts[:, 0] @ scores.coefficients.clip(0)
        result = Refined(budget.spent - before)
        if not len(rivals := np.flatnonzero(margins >= 0)):
            return result._replace(certificate=refinement.certificate)
        if not (margins < (closable if room is None else _HOPELESS * room))[rivals].all():
            return result._replace(is_hopeless=True)
        # Flat lines are the better start for a network that was trained on intervals.
        starts = [scores.slopes, self._scores(found, FLAT_RAMP).slopes]
        worst = functions[:, [margins.argmax()]]
        slopes = min(starts, key=lambda each: highest(scores.bound(worst, each))[0])
        climb = functools.partial(self._climb, claim, region, budget) if room else None
        branching = Branching(scores, functions, enough, self.network.batch, climb)
        if splits := branching.certificate(rivals, in_levels(slopes), budget, allowance):
            whole = Certificate(*refinement.certificate[:4], *splits[4:])
            return result._replace(certificate=whole)
        return result._replace(is_hopeless=branching.is_complete)

    def values(self, claim: Claim, inputs: np.ndarray, budget: Budget) -> np.ndarray:
        """[classes, N]: the network's own margins at inputs [..., N], and −∞ for no rival."""
        budget.spend(inputs.shape[-1])
        return self._margins_of(claim, self.network(inputs))

    def _climb(
        self, claim: Claim, region: Region, budget: Budget, points: np.ndarray, rivals: np.ndarray
    ) -> None:
        """Frank-Wolfe steps from these points of one box, which raise if they reach a break."""
        for step in range(_CLIMBING_STEPS + 1):
            margins = self.values(claim, points, budget)
            if (worst := margins.max(axis=0)).max() >= 0:
                raise BreakFoundError(points[..., worst.argmax()])
            if step == _CLIMBING_STEPS or not claim.epsilon:
                return
            kept = np.argsort(-margins[rivals, np.arange(len(rivals))], kind="stable")[:_CLIMBERS]
            points, rivals = points[..., kept], rivals[kept]
            found = self._scores(self._around(points, 0.0, budget))
            found.bound(self._functions(claim)[:, rivals])
            points = points + (region.farthest(found.on_input) - points) * (2 / (step + 4))

    def _by_lines(
        self, claim: Claim, region: Region, budget: Budget, method: Method, hope: float
    ) -> Bounds:
        """Each box's rivals go back from the worst one down, until one of them fails."""
        found = Propagation(self.network, region, budget)
        margins, functions = self._worst(claim, found), self._functions(claim)
        forward, ranked = margins.max(axis=0), np.argsort(-margins, axis=0, kind="stable")
        blame = np.zeros((region.bounds.ends.shape[1] - 1, found.count))
        ramp = FLAT_RAMP if method == Method.FLAT_LINES else LEANING_RAMP
        is_hopeful, cells, scores = forward < hope, np.arange(found.count), None
        for rank, rivals in enumerate(ranked):
            left = np.flatnonzero(is_hopeful & (margins[rivals, np.arange(found.count)] >= 0))
            if not len(left):
                break
            if len(left) < _FEW_LEFT * len(cells):
                cells, scores = left, None
            scores = scores or self._scores(
                found, ramp, cells if len(cells) < found.count else None
            )
            at = rivals[cells], cells
            bounds = highest(scores.bound(functions[:, at[0]])) + claim.lead + MARGIN_SLACK
            margins[at] = np.fmin(margins[at], bounds)
            is_hopeful[cells] &= margins[at] < 0
            if not rank and len(blame) > 1 and ramp == LEANING_RAMP and not is_hopeful[cells].all():
                blame[:, cells] = scores.blame()
        return Bounds(margins.max(axis=0), forward, blame)

    def _around(self, points: np.ndarray, reach: float, budget: Budget) -> Propagation:
        box = Planes(np.array([[points], [points]], np.float32)).widened(reach)
        return Propagation(self.network, Region(box), budget)

    def _batches(self, chosen: np.ndarray, parts: int = 1) -> Iterator[np.ndarray]:
        if len(chosen):
            size = max(1, self.network.batch // min(parts + 1, 4))
            yield from np.array_split(chosen, math.ceil(len(chosen) / size))

    def _scores(
        self, found: Propagation, ramp: float = LEANING_RAMP, cells: Any = None
    ) -> Substitution:
        return Substitution(found, len(found.planes) - 1, cells=cells, ramp=ramp)

    def _functions(self, claim: Claim) -> np.ndarray:
        scores = np.eye(self.program.num_classes, dtype=np.float32)
        return scores - scores[:, claim.label, None]

    def _worst(self, claim: Claim, found: Propagation) -> np.ndarray:
        margins = found.margins(claim.label).astype(np.float64) + claim.lead + MARGIN_SLACK
        margins = np.nan_to_num(margins, nan=np.inf, neginf=np.inf)
        return np.where(claim.rivals_among(len(margins))[:, None], margins, -np.inf)

    def _margins_of(self, claim: Claim, scores: np.ndarray) -> np.ndarray:
        margins = scores - scores[claim.label] + claim.lead
        return np.where(claim.rivals_among(len(scores))[:, None], margins, -np.inf)

    def _windowed(self, images: tf.Tensor) -> tf.Tensor:
        return self.program.window.call(images) if self.program.window else tf.identity(images)
