"""Square (Andriushchenko et al., ECCV 2020): random search that needs no gradient."""

import math

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.box import per_row
from tf_crobust.attacks.candidates import Candidates

QUERIES = 5000
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_STRIPES, _SQUARES = 100, 101
# Queries between two pieces of work that a stopped evaluation keeps.
_LEG = 1000


def side(query: int, height: int, width: int) -> int:
    share = 0.8 / 2 ** sum(query > mark for mark in _HALVINGS)
    return min(max(round(math.sqrt(share * height * width)), 1), height, width)


def square(
    arena: Arena, examples: np.ndarray, transforms: np.ndarray, queries: int | None = None
) -> Candidates:
    """Adds noise around one transform of each example. Returns the best point of each."""
    queries = queries or arena.scaled(QUERIES)
    _, width, channels = arena.image_shape

    def stripes(block: slice) -> Arrays:
        noise = np.sign(arena.uniform(examples[block], [1, width, channels], _STRIPES))
        start = Candidates.at(arena, examples[block], transforms[block], noise)
        reading = arena.engine.read(start.image, arena.labels[start.example])
        start.observe(arena, np.arange(len(start)), start.transform, start.image, reading)
        return start.arrays()

    return resume(arena, Candidates(**arena.in_blocks(examples, stripes)), range(1, queries))


def resume(arena: Arena, candidates: Candidates, queries: range) -> Candidates:
    """Goes on from points that the model has seen. Later queries paint smaller squares."""
    for done in range(0, len(queries), _LEG):
        candidates = candidates.standing(arena)
        if len(candidates):
            arena.expect(len(candidates) * (len(queries) - done))
            candidates = _leg(arena, candidates, queries[done : done + _LEG])
    return candidates.standing(arena)


def _leg(arena: Arena, candidates: Candidates, queries: range) -> Candidates:
    def work(block: slice) -> Arrays:
        part = candidates.take(block)
        _search(arena, part, queries)
        return part.arrays()

    return Candidates(**arena.in_blocks(candidates.example, work))


def _search(arena: Arena, best: Candidates, queries: range) -> None:
    height, width, channels = arena.image_shape
    random, box = arena.generator(_SQUARES, queries.start), best.box(arena)
    rows = np.arange(len(best))
    for query in queries:
        size = side(query, height, width)
        top, left = random.integers([height - size + 1, width - size + 1])
        window = np.s_[rows, top : top + size, left : left + size]
        upwards = random.random(channels) < 0.5
        low, high = box.low[window], box.high[window]
        patch = np.where(upwards, high, low)
        # A square that is already there would waste the query, so its opposite is tried.
        same = (patch == best.image[window]).all(axis=(1, 2, 3))
        points = best.image[rows]
        points[:, top : top + size, left : left + size] = np.where(
            per_row(same), np.where(upwards, low, high), patch
        )
        reading = arena.engine.read(points, arena.labels[best.example[rows]])
        # Taking ties as well lets the search cross the plateaus of a saturated model.
        level = reading.margin == best.margin[rows]
        best.image[rows[level]] = points[level]
        rows = rows[best.observe(arena, rows, best.transform[rows], points, reading)]
        if not len(rows):
            return
