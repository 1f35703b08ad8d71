"""APGD (Croce and Hein, ICML 2020): PGD with momentum, and a step that each image halves."""

import dataclasses
import functools

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.box import per_row
from tf_crobust.attacks.candidates import Candidates, rivals
from tf_crobust.attacks.objectives import Loss, Objective

STEPS, TARGETS = 100, 9
_CHECKPOINT_PERCENTS = (22, 41, 57, 70, 80, 87, 93, 99)


def checkpoints(steps: int) -> list[int]:
    return sorted({max(1, round(percent * steps / 100)) for percent in _CHECKPOINT_PERCENTS})


def apgd(arena: Arena, examples: np.ndarray, transforms: np.ndarray) -> None:
    """One run on cross-entropy, then one on the targeted DLR loss for each likely wrong class."""
    steps, runs = arena.scaled(STEPS), 1 + min(TARGETS, arena.num_classes - 1)

    def rank(block: slice) -> Arrays:
        labels = arena.labels[examples[block]]
        reading = arena.engine.read(arena.centres(examples[block], transforms[block]), labels)
        return {"targets": rivals(reading.logits, labels, TARGETS)}

    def work(run: int, open_rows: np.ndarray, block: slice) -> Arrays:
        rows = open_rows[block]
        objective = Objective(Loss.CROSS_ENTROPY)
        if run:
            objective = Objective(Loss.TARGETED_DLR, targets[rows, run - 1])
        noise = arena.uniform(examples[rows], arena.image_shape, run)
        _run(arena, Candidates.at(arena, examples[rows], transforms[rows], noise), objective, steps)
        return {}

    targets = arena.in_blocks(examples, rank)["targets"]
    for run in range(runs):
        rows = np.flatnonzero(~arena.broken[examples])
        if not len(rows):
            return
        arena.expect(2 * len(rows) * (runs - run) * (steps + 1))
        arena.in_blocks(examples[rows], functools.partial(work, run, rows))


@dataclasses.dataclass
class _State:
    """Per row. `rises` counts since the last checkpoint, and `checked_loss` is the best at it."""

    row: np.ndarray
    point: np.ndarray
    previous: np.ndarray
    signs: np.ndarray
    loss: np.ndarray
    best_point: np.ndarray
    best_signs: np.ndarray
    best_loss: np.ndarray
    checked_loss: np.ndarray
    size: np.ndarray
    rises: np.ndarray
    just_halved: np.ndarray

    def take(self, rows: np.ndarray) -> "_State":
        return _State(**{name: part[rows] for name, part in vars(self).items()})

    def see(self, loss: np.ndarray, gradient: np.ndarray) -> None:
        self.rises += loss > self.loss
        self.loss, self.signs = loss, np.sign(gradient)
        better = loss > self.best_loss
        self.best_loss[better] = loss[better]
        self.best_point[better], self.best_signs[better] = self.point[better], self.signs[better]

    def check(self, window: int) -> None:
        stalled = ~self.just_halved & (self.best_loss <= self.checked_loss)
        halve = (self.rises <= 0.75 * window) | stalled
        self.size[halve] /= 2
        self.point[halve], self.signs[halve] = self.best_point[halve], self.best_signs[halve]
        self.just_halved, self.checked_loss = halve, self.best_loss.copy()
        self.rises[:] = 0


def _run(arena: Arena, start: Candidates, objective: Objective, steps: int) -> None:
    count, box = len(start), start.box(arena)

    def each(value: float, dtype: type = np.float32) -> np.ndarray:
        return np.full(count, value, dtype)

    state = _State(
        np.arange(count),
        *(start.image.copy(), start.image.copy(), np.zeros_like(start.image), each(np.inf)),
        *(start.image.copy(), np.zeros_like(start.image), each(-np.inf), each(-np.inf)),
        *(each(2 * arena.threat.epsilon), each(0, int), each(True, bool)),
    )
    marks = checkpoints(steps)
    windows = dict(zip(marks, np.diff([0, *marks]).tolist(), strict=True))
    for done in range(steps + 1):
        examples = start.example[state.row]
        slope = arena.engine.slope(state.point, arena.labels[examples], objective.take(state.row))
        arena.claim(slope.reading.suspect, examples, start.transform[state.row], state.point)
        state.see(slope.loss, slope.gradient)
        if (broken := arena.broken[examples]).all():
            return
        if broken.any():
            state, box = state.take(~broken), box.take(~broken)
        if done in windows:
            state.check(windows[done])
        here = state.point
        ahead = box.clip(here + per_row(state.size) * state.signs)
        if done:
            ahead = box.clip(here + 0.75 * (ahead - here) + 0.25 * (here - state.previous))
        state.point, state.previous = ahead, here
