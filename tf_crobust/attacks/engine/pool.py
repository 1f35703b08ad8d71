"""Every pass through the model: in batches, counted, and spread over the devices."""

import copy
import dataclasses
import math
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.batches import Arrays, DynamicBatch, Reader, StaticBatch
from tf_crobust.attacks.engine.slots import Kernels, StepRule, Tensors
from tf_crobust.models.protocol import VERDICT_DRAWS, WRONG_SHARE, Guide, Model, Passes, Scores
from tf_crobust.runtime import cores, hardware, steps
from tf_crobust.runtime.batching import in_batches, spread, traced

# Below these, a call costs more than its passes, and a core gains nothing from rows of its own.
_FEWEST_SLOTS, _FEWEST_SLOTS_PER_CORE = 8, 4
# A guide's scores only break ties among the model's own, so they get this share of their spread.
_GUIDE_SHARE = 1e-5
# On a CPU more slots than hold this many pixels cost memory, and gain no speed.
_CPU_PIXELS = 1 << 21


def slots_for(batch_size: int, shape: tuple[int, ...]) -> int:
    """How many slots suit examples of shape [N, H, W, C]."""
    return batch_size if hardware.has_accelerator() else min(batch_size, useful_slots(shape))


def useful_slots(shape: tuple[int, ...], wanted: int = sys.maxsize) -> int:
    """The power of two beyond which more slots are not `wanted`, or gain nothing on a CPU."""
    useful = max(_FEWEST_SLOTS, min(wanted, _CPU_PIXELS // math.prod(shape[1:])))
    return 1 << useful.bit_length() - 1


class Report(NamedTuple):
    """The busy slots after a call: their `candidates`, and which of those have `finished`."""

    candidates: np.ndarray
    finished: np.ndarray
    read: Reader


class Pool:
    """Steps any number of candidates through a model, `size` at a time.

    Args:
        eot_samples: draws of a randomised model to average over.
        surrogate: another model, whose gradients attacks also try.

    Attributes:
        quick: whether it searches in bfloat16.
        guides: the other gradients that attacks also try, and `guide` the one that it follows.
    """

    def __init__(
        self,
        model: Model,
        size: int = 128,
        strategy: tf.distribute.Strategy | None = None,
        eot_samples: int = 8,
        passes: Passes | None = None,
        surrogate: Model | None = None,
    ) -> None:
        self.model, self.passes, self.guides = model, passes or Passes(), list(model.guides)
        if surrogate:
            self.guides.append(Guide("transfer", _at_its_batch_size(surrogate), surrogate.compiles))
        self.quick = False
        self.guide: Guide | None = None
        self.draws = eot_samples if model.randomised else 1
        spreads = model.spreads and (surrogate or model).spreads
        # Workers share out the examples, and not the slots.
        if strategy and (hardware.is_multi_worker(strategy) or not spreads):
            strategy = None
        replicas = strategy.num_replicas_in_sync if strategy else 1
        on_tpu = strategy is not None and hardware.is_tpu(strategy)
        self._strategy = strategy if replicas > 1 or on_tpu else None
        self.size = replicas * (model.fixed_batch or max(1, size // replicas))
        self._is_dynamic = not (
            self._strategy
            or hardware.has_accelerator()
            or hardware.wants_xla()
            or model.fixed_batch
            or (surrogate and surrogate.fixed_batch)
        )
        # Threads would take a randomised model's draws in no fixed order.
        self._by_rows = (
            spreads
            and not (model.randomised or (surrogate or model).randomised)
            and self.size >= _FEWEST_SLOTS_PER_CORE * cores.usable()
        )
        # A TPU rounds float32 products, so its verdicts come from the host.
        self._judges = None if on_tpu else self._strategy
        self._judged_size = self.size if self._judges else model.fixed_batch or self.size
        self._pads = bool(self._judges or model.fixed_batch)
        self._decide = traced(spread(self._decision, self._judges), static=self._pads)
        self._logits = traced(lambda points: [model.logits(points)], static=bool(model.fixed_batch))
        self._calls: dict[Any, Callable[..., Tensors]] = {}

    def variant(self, quick: bool | None = None, guide: Guide | None = None) -> "Pool":
        """The pool with another source of gradients. It shares the counts and the graphs."""
        other = copy.copy(self)
        other.guide = guide
        other.quick = self.quick if quick is None else quick and bool(self.model.quick_logits)
        return other

    def in_float32(self) -> "Pool":
        """The pool, with no variant that searches in bfloat16."""
        other = self.variant(quick=False)
        other.model = dataclasses.replace(self.model, quick_logits=None)
        return other

    @property
    def tolerance(self) -> float:
        """Points whose margin is within this of zero are checked on the model as given."""
        return self.model.quick_error if self.quick else 0.0

    def decide(self, points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """The scores and the margins of one draw of the model as it was given."""
        size = self._judged_size
        return in_batches(
            self._decide, size, points, labels, pad=self._pads, on_batch=self.passes.add
        )

    def logits(self, points: np.ndarray) -> np.ndarray:
        """The logits of the copy that attacks work on, averaged over the draws."""
        fixed = self.model.fixed_batch
        size = fixed or max(self.size, useful_slots(points.shape) // 4)
        draws = [
            in_batches(self._logits, size, points, pad=bool(fixed), on_batch=self.passes.add)[0]
            for _ in range(self.draws)
        ]
        return np.mean(draws, axis=0)

    def judge(self, points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's margin and predicted class. It is wrong unless its margin is below zero."""
        count = VERDICT_DRAWS if self.model.randomised else 1
        draws = [self.decide(points, labels) for _ in range(count)]
        scores, margins = map(np.array, zip(*draws, strict=True))
        self.passes.non_finite += int(np.isposinf(margins).any(axis=0).sum())
        telling = (
            np.argsort(-margins, axis=0)[math.ceil(WRONG_SHARE * count) - 1],
            range(len(labels)),
        )
        return margins[telling], scores[telling].argmax(axis=1)

    def seconds_per_pass(self, image_shape: tuple[int, ...]) -> float:
        """The time of one image's forward pass in a full batch. It is not counted as work."""
        size = self._judged_size
        batch = tf.zeros([size, *image_shape]), tf.zeros([size], tf.int32)
        return timeit.repeat(lambda: self._decide(*batch)[1].numpy(), repeat=2, number=1)[-1] / size

    def run(
        self,
        kernels: Kernels,
        points: int,
        most_per_call: int,
        waiting: np.ndarray,
        inputs_of: Callable[[np.ndarray], Arrays],
        is_open: Callable[[np.ndarray], np.ndarray],
    ) -> Iterator[Report]:
        """Tries so many points for each waiting candidate, and reports after every call.

        Args:
            most_per_call: more points than this are cut into calls of equal length.
            inputs_of: the inputs of the slots that these candidates fill.
            is_open: which candidates are still wanted. The others give up their slots.
        """
        if not len(waiting):
            return
        calls = math.ceil(points / most_per_call)
        steps_per_call = math.ceil(points / calls)
        counts = {"points": points, "steps_per_call": steps_per_call}

        def all_inputs_of(rows: np.ndarray) -> Arrays:
            return inputs_of(rows) | {n: np.full(len(rows), c, np.int32) for n, c in counts.items()}

        batch = (DynamicBatch if self._is_dynamic else StaticBatch)(
            all_inputs_of, kernels.begin, self._call(kernels)
        )
        held, calls_left = np.resize(waiting, self.size), np.zeros(self.size, int)
        while True:
            calls_left[~is_open(held)] = 0
            waiting = waiting[is_open(waiting)]
            filled = np.flatnonzero(calls_left == 0)[: len(waiting)]
            if len(filled):
                held[filled], waiting = waiting[: len(filled)], waiting[len(filled) :]
                calls_left[filled] = calls
                batch.fill(held, filled)
            if not len(busy := np.flatnonzero(calls_left)):
                return
            rows, read = batch.step(busy)
            calls_left[busy] -= 1
            self._count(kernels.rule, rows * steps_per_call)
            yield Report(held[busy], calls_left[busy] == 0, read)

    def _count(self, rule: StepRule, rows: int) -> None:
        rows *= self.draws
        self.passes.add(
            rows * (bool(self.guide) or not rule.uses_gradient), rows * rule.uses_gradient
        )

    def _decision(self, points: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        scores = self.model.decide(points)
        return [scores, self.model.criterion.margin(scores, labels)]

    def _call(self, kernels: Kernels) -> Callable[..., Tensors]:
        """The compiled call that takes several steps in every slot."""

        def advance(inputs: Tensors, state: Tensors) -> Tensors:
            def step(state: Tensors) -> list[Tensors]:
                now = inputs | state
                seen = self._look(now, kernels.slope if kernels.rule.uses_gradient else None)
                return [state | kernels.step(now, *seen)]

            state = state | {"suspect_margin": tf.fill(tf.shape(inputs["label"]), -np.inf)}
            return _repeated(step, state, inputs["steps_per_call"][0])

        key = kernels, self.quick, self.guide
        if key not in self._calls:
            if hardware.wants_xla() and self.model.compiles and (self.guide or self.model).compiles:
                advance = traced(advance, xla=True)
            self._calls[key] = (
                cores.on_all(advance, self._by_rows)
                if self._is_dynamic
                else traced(spread(advance, self._strategy))
            )
        return self._calls[key]

    def _look(self, now: Tensors, slope: Callable[..., tf.Tensor] | None) -> list[tf.Tensor]:
        """The logits, the margin and the gradient: over draws, their mean, maximum and sum."""
        logits_of = self.model.quick_logits if self.quick else self.model.logits
        assert logits_of is not None
        steering: Scores = self.guide.logits if self.guide else logits_of

        def with_gradient(point: tf.Tensor) -> list[tf.Tensor]:
            assert slope is not None
            logits, [gradient] = steps.vjp(steering, lambda z: slope(now, z), [point])
            if not self.guide:
                return [logits, logits, gradient]
            # Where the model's own scores do not move, the guide's say which point is best.
            own = logits_of(point)
            spread = tf.reduce_max(own, 1, True) - tf.reduce_min(own, 1, True)
            return [own, own + _GUIDE_SHARE * spread * tf.nn.log_softmax(logits), gradient]

        def draw() -> list[tf.Tensor]:
            point = now["point"]
            own, logits, gradient = (
                steps.in_own_graph(with_gradient, point)
                if slope
                else (*[logits_of(point)] * 2, 0.0)
            )
            shape = point.shape[0], self.model.num_classes
            own, logits = tf.ensure_shape(own, shape), tf.ensure_shape(logits, shape)
            gradient = tf.ensure_shape(gradient, point.shape if slope else [])
            margin = self.model.criterion.margin(own, now["label"])
            return [logits, margin, tf.convert_to_tensor(gradient)]

        def one_more(so_far: list[tf.Tensor]) -> list[list[tf.Tensor]]:
            (logits, worst, gradient), new = so_far, draw()
            return [[logits + new[0], tf.maximum(worst, new[1]), gradient + new[2]]]

        if self.draws == 1:
            return draw()
        logits, worst, gradient = _repeated(one_more, draw(), self.draws - 1)
        return [logits / self.draws, worst, gradient]


def _repeated(step: Callable[[Any], list[Any]], state: Any, times: tf.Tensor | int) -> Any:
    return tf.while_loop(
        lambda _: True, step, [state], maximum_iterations=times, parallel_iterations=1
    )[0]


def _at_its_batch_size(model: Model) -> Scores:
    def logits(points: tf.Tensor) -> tf.Tensor:
        count, size = points.shape[0], model.fixed_batch or points.shape[0]
        batches = np.resize(np.arange(count), (math.ceil(count / size), size))
        return tf.concat([model(tf.gather(points, rows)) for rows in batches], 0)[:count]

    return logits if model.fixed_batch else model.logits
