"""Lattices of transforms, and the search that cuts their cells wherever a break could lie."""

import math

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.threat import TransformSpace

# From one point of a lattice to the next, the edge of the image moves by at most so many pixels,
# or by that many 32nds of a larger image's side.
_SPACING, _SPACED_SIDE = 1.5, 32
# A lattice is about as fine as the paper's grid in (θ, dx, dy), and it is of no use beyond a size.
FEWEST_POINTS, _FEWEST_OTHERS, MOST_POINTS, MOST_AXES = (11, 5, 5), 7, 4096, 3
# A cell has room for a break if its margin would reach zero at this multiple of the example's
# slope, which is the 32nd steepest between neighbouring points of the lattice.
_SLOPE_FACTOR, _BRIEF_SLOPE_FACTOR, _SLOPE_RANK = 3.0, 2.0, 32
# The most further points for an example, for each point of the lattice.
_POINTS_PER_SCANNED, _BRIEF_POINTS_PER_SCANNED = 24, 6
# In pixels. Within a smaller cell, the image hardly changes.
_SMALLEST_CELL = 0.01


def has_lattice(space: TransformSpace) -> bool:
    """Whether so few parameters vary that a lattice can cover them."""
    return int(np.count_nonzero(space.radius)) <= MOST_AXES


def point_counts(stage: Stage, coarse: bool) -> list[int]:
    """A lattice's points along each axis: its stops, or an odd count, which includes zero."""
    reach = stage.space.radius * stage.space.pixels_per_unit(stage.image_shape)
    spacing = _SPACING * max(1, max(stage.image_shape[:2]) / _SPACED_SIDE)
    fewest = [*FEWEST_POINTS, *[_FEWEST_OTHERS] * (len(reach) - 3)]
    stops = stage.space.stops(stage.image_shape)
    while True:
        counts = np.maximum(2 * np.ceil(reach / spacing) + 1, fewest) ** (reach > 0)
        if np.where(stops, stops, counts).prod() <= MOST_POINTS or (counts <= fewest).all():
            counts = (counts.astype(int) + 1) // 2 | 1 if coarse else counts.astype(int)
            return np.where(stops, stops, counts).tolist()
        spacing *= 1.1


def refine(
    stage: Stage,
    examples: np.ndarray,
    transforms: np.ndarray,
    margins: np.ndarray,
    counts: list[int],
    brief: bool,
) -> None:
    """Cuts the cells that have most room, round by round.

    Args:
        transforms: [G, P] or [N, G, P], which begin with a lattice of `counts`.
        margins: [N, G], at those transforms.
    """
    space, used = stage.space, margins.shape[1]
    pixels, cuts_left = space.pixels_per_unit(stage.image_shape), _cuts(stage, used, brief)
    spacing = 2 * space.radius * np.greater(counts, 1) / np.maximum(np.subtract(counts, 1), 1)
    if not (spacing := spacing * ~space.is_discrete).any():
        return
    steepest = _steepest(stage, margins, counts, spacing * pixels, brief)
    shape = len(examples), used + 2 * cuts_left
    margin, size = np.zeros((2, *shape), np.float32)
    centres, radii = np.zeros((2, *shape, len(counts)), np.float32)

    def store(at: tuple[np.ndarray, np.ndarray | slice], *cell: np.ndarray) -> None:
        centres[at], radii[at], size[at] = *cell, np.linalg.norm(cell[1] * pixels, axis=-1)

    rows, margin[:, :used] = np.arange(len(examples)), margins
    store((rows, slice(used)), transforms, spacing / 2)
    while len(rows := rows[~stage.broken[examples[rows]]]):
        is_cut = size[rows, :used] > _SMALLEST_CELL
        needed_slope = np.where(is_cut, -margin[rows, :used] / size[rows, :used], np.inf)
        has_room = needed_slope.min(axis=1) < steepest[rows]
        rows, needed_slope = rows[has_room], needed_slope[has_room]
        # Each example fills whole slots, and a few examples fill all of them between them.
        slots = max(4, stage.side_by_side // max(1, len(rows)))
        cuts = min(slots * grid.PER_SLOT // 2, cuts_left, max(1, used // 4))
        if not len(rows) or not cuts:
            break
        # Each cell keeps the middle third of its longest side, and two new ones get the rest.
        cells = rows[:, None], np.argpartition(needed_slope, cuts, axis=1)[:, :cuts]
        centre, radius, new = centres[cells], radii[cells], (rows, slice(used, used + 2 * cuts))
        step = 2 / 3 * radius * np.eye(len(counts), dtype=np.float32)[(radius * pixels).argmax(2)]
        outer = np.hstack([centre - step, centre + step])
        store(cells, centre, radius - step)
        store(new, inside := space.clip(outer), np.hstack([radius - step] * 2))
        seen = grid.margins_at(stage, examples[rows], inside)
        margin[new] = np.where((inside == outer).all(axis=2), seen, -np.inf)
        used, cuts_left = used + 2 * cuts, cuts_left - cuts


def _cuts(stage: Stage, scanned: int, brief: bool) -> int:
    each = _BRIEF_POINTS_PER_SCANNED if brief else _POINTS_PER_SCANNED
    return stage.scaled(each * scanned) // 2


def _steepest(
    stage: Stage, margins: np.ndarray, counts: list[int], steps: np.ndarray, brief: bool
) -> np.ndarray:
    """How fast each example's margin may rise within a cell, for each pixel that the edge moves."""
    lattice = margins[:, : math.prod(counts)].reshape(-1, *counts)
    slopes = [
        abs(np.diff(lattice, axis=axis + 1)).reshape(len(lattice), -1) / step
        for axis, step in enumerate(steps)
        if step
    ]
    ranked = np.sort(np.nan_to_num(np.hstack(slopes)), axis=1)
    slope = ranked[:, -1 - min(_SLOPE_RANK, ranked.shape[1] // 20)]
    factor = (_BRIEF_SLOPE_FACTOR if brief else _SLOPE_FACTOR) * max(1, stage.config.effort) ** 0.25
    # Scores that do not move say nothing of where a break lies, so every cell has room.
    return np.where(slope > 0, factor * slope, np.inf)
