"""Branch and bound: halve the cells that fail until none is left, or halving cannot help."""

import math
from threading import Event

import numpy as np

from tf_crobust.proofs import codes
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.prover import pixels, regions
from tf_crobust.proofs.prover.attempt import Attempt, ProofStatus
from tf_crobust.proofs.prover.budget import Budget, OutOfCellsError
from tf_crobust.proofs.prover.levels import Level, LevelProver
from tf_crobust.proofs.prover.probing import FailureError, Probe
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.fill import Fill

# A further axis is tried this many pixels wide, and its weight changed by at most this factor.
_TRIAL_WIDTH, _MAX_REWEIGHTING = 0.02, 20
# The cells of one level are held in memory together.
MAX_OPEN_CELLS = 1 << 22


def prove(
    prover: Prover, claim: Claim, cells: int, stop: Event | None = None, is_thorough: bool = True
) -> Attempt:
    """Searches for a proof of the claim within a budget of `cells`. Setting `stop` cancels it.

    Args:
        is_thorough: whether to use planes, and to refine and split units. Without those, it soon
            stops at a transform where cheaper bounds fail.
    """
    budget = Budget(cells, stop)
    probe = Probe(prover, claim, budget, is_thorough)
    levels = LevelProver(prover, claim, budget, probe)
    try:
        with np.errstate(all="ignore"):
            tree = _tree(prover, claim, probe, levels)
    except OutOfCellsError:
        return Attempt(ProofStatus.OUT_OF_CELLS, budget.cells, transform=probe.lead)
    except FailureError as end:
        failure = ProofStatus.FAILS_AT_A_TRANSFORM
        return Attempt(failure, budget.cells, transform=probe.lead, noise=end.noise)
    return Attempt(ProofStatus.PROVED, budget.cells, tree, boxes=levels.proved.packed())


def fewest_cells(space: TransformSpace, image_shape: tuple[int, ...], fill: Fill) -> int:
    """How many cells the limits must be cut into before any is small enough to bound."""
    radii, count = space.radius * space.is_geometric, 1
    while pixels.window_for(radii, image_shape, space, fill) > pixels.MAX_WINDOW:
        radii[np.argmax(radii * space.pixels_per_unit(image_shape))] /= 2
        count *= 2
    return count


def _tree(prover: Prover, claim: Claim, probe: Probe, levels: LevelProver) -> np.ndarray:
    """The nodes of a proof, level by level. Noise alone is a single cell."""
    space, (level, nodes) = claim.space, _root(prover, claim)
    if not space.moves:
        levels.prove_alone(level.cells)
        return np.array([codes.LEAF], np.uint8)
    pixels_per_unit = _pixels_per_unit(claim)
    probe.open()
    while count := len(level.scores):
        if count > MAX_OPEN_CELLS:
            raise OutOfCellsError
        radii = level.cells.radii
        window = pixels.window_for(radii.max(axis=0), claim.image.shape, space, claim.fill)
        if fits := window <= pixels.MAX_WINDOW:
            levels.prove(level, pixels_per_unit)
        widths = radii * pixels_per_unit * (level.weights if fits else space.is_geometric)
        nodes.append(np.where(level.nodes, level.nodes, codes.halving(widths.argmax(axis=1))))
        level = _halves(level, nodes[-1])
    return np.concatenate(nodes)


def _root(prover: Prover, claim: Claim) -> tuple[Level, list[np.ndarray]]:
    """The cell of all transforms, and the nodes of the tree above it."""
    ends, window, nodes = claim.space.ends, prover.program.window, []
    whole, reach = (claim.whole_shifts, window.reach + claim.whole_shifts) if window else (0, 0)
    root = CellBatch.around(ends.mean(axis=0)[None], (ends[1] - ends[0]) / 2, reach)
    if whole:
        root.centres[:, 1:3], root.radii[:, 1:3] = whole - ends[1, 1] + 0.5, 0.5
        root.shifts[:] = -whole, round(2 * ends[1, 1]) - whole - 1
        nodes.append(np.array([codes.WHOLE_SHIFTS], np.uint8))
    return Level(root, 0, np.zeros(1), np.ones(root.radii.shape), np.zeros(1, np.uint8)), nodes


def _pixels_per_unit(claim: Claim) -> np.ndarray:
    """How far each axis moves a typical pixel, or the shift that widens the ranges as much."""
    space, shape = claim.space, claim.image.shape
    usual = space.pixels_per_unit(shape).astype(np.float64)
    if len(usual) > 3:  # What these do depends on the image: contrast leaves black as it is.
        centres = space.at(np.full((len(usual), len(usual)), 0.5))
        cells = CellBatch.around(centres, np.diag(_TRIAL_WIDTH / usual))
        ranges = [regions.pixel_ranges(claim, some) for _, some in regions.batches(claim, cells)]
        widths = np.diff(np.concatenate(ranges, axis=1), axis=0).sum(axis=(0, 2, 3, 4))
        factors = widths / max(widths[1:3].mean(), 1e-9)
        usual *= np.clip(factors, 1 / _MAX_REWEIGHTING, _MAX_REWEIGHTING)
    return np.r_[math.radians(max(shape[:2]) / 3), 1, 1, usual[3:]]


def _halves(level: Level, nodes: np.ndarray) -> Level:
    """The next level: the two children of each cell that is not a leaf, in turn."""
    parents = np.flatnonzero(nodes != codes.LEAF).repeat(2)
    cells, nodes, is_second = level.cells.take(parents), nodes[parents], np.arange(len(parents)) % 2
    step = cells.radii / 2 * (nodes[:, None] == codes.halving(np.arange(cells.radii.shape[1])))
    for axis, code in enumerate(codes.HALVES_SHIFTS):
        rows = np.flatnonzero(nodes == code)
        middles = cells.shifts[rows, axis].sum(axis=1) // 2
        cells.shifts[rows, axis, 1 - is_second[rows]] = middles + is_second[rows]
    centres = cells.centres + step * (2 * is_second[:, None] - 1)
    cells = cells._replace(centres=centres, radii=cells.radii - step)
    first = level.first + len(level.scores)
    return Level(cells, first, level.scores[parents], level.weights[parents], 0 * nodes)
