"""The step-indexed training loop.

Keras's `fit` cannot start in mid-epoch, and fails under MultiWorkerMirroredStrategy.
"""

import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.defenses import Defense
from tf_crobust.defenses.base import SAFE_PGD_STEPS, WEAK_ATTACK
from tf_crobust.defenses.search import Batch, default_step_size
from tf_crobust.errors import DivergedError, UserError, first_line
from tf_crobust.runtime import compat, hardware
from tf_crobust.runtime.interrupts import on_stop_signal
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store import files
from tf_crobust.training import checkpoints, history
from tf_crobust.training.plan import Plan
from tf_crobust.training.revival import revive_idle_units
from tf_crobust.training.supervisor import Supervisor
from tf_crobust.training.validation import Validator

log = logging.getLogger(__name__)

# A unit that is revived later in a run than this has too little time to learn.
_REVIVAL_SHARE = 0.7
# TensorBoard gets at most so many points besides the epochs', and gets them this often.
_MOST_POINTS, _FEWEST_STEPS_APART, _LOG_SECONDS = 1000, 5, 15.0
# Its multiples spread evenly, so any part of a batch has its share of clean images.
_GOLDEN_RATIO = 0.618034


class Trainer:
    """Takes a model from its latest checkpoint to a given step. Only the chief writes."""

    def __init__(
        self, plan: Plan, model: Defense, run_dir: files.PathLike, checkpoint_seconds: float
    ) -> None:
        self._plan, self._model, self._run_dir = plan, model, run_dir
        self._strategy, self._pipeline = plan.strategy, plan.pipeline
        self._is_chief = hardware.is_chief(plan.strategy)
        self._checkpoint_seconds = checkpoint_seconds
        self._saved_step = 0
        self._saved_at = self._logged_at = time.monotonic()
        with plan.strategy.scope():
            self._optimizer_state = compat.optimizer_variables(
                model.optimizer, model.network.trainable_weights
            )
        self._step = tf.function(self._distributed_step)
        # Validation and export use a float32 copy, built outside the strategy's scope.
        self.float32_model = plan.wrap(plan.new_network())
        self._validator = Validator(self.float32_model, plan.strategy)
        self.progress, self.supervisor = checkpoints.Progress(), Supervisor(plan, self._validator)
        self._recoveries = (0, False)

    def restore(self) -> None:
        """Goes to the latest checkpoint, if there is one."""
        if checkpoint := checkpoints.load_latest(self._run_dir):
            self._model.network.set_weights(checkpoint.weights)
            for variable, value in zip(self._optimizer_state, checkpoint.optimizer, strict=True):
                variable.assign(value)
            self.progress = checkpoint.progress
            self.supervisor = dataclasses.replace(
                self.supervisor, state=checkpoint.supervision, kept=checkpoint.kept
            )
            self._saved_step = self.progress.step
            if self._is_chief:
                self._write_history()
        earliest, latest = hardware.span_over_workers(self._strategy, self.progress.step)
        if earliest != latest:
            raise UserError("To resume, every worker must see the same --output_dir.")

    def run_to(self, last_step: int) -> None:
        """Trains, and leaves the weights in `float32_model`. Saves first if told to stop."""
        progress, stop = self.progress, threading.Event()
        if 0 < progress.step < last_step:
            log.info("Resuming from step %d", progress.step)
        if not progress.step:
            self.supervisor.begin(self._model.network.get_weights())
        shown = self._is_chief and progress.step < last_step
        bar = progress_bar(shown, desc="Training", total=last_step, initial=progress.step)
        with on_stop_signal(stop.set), bar:
            for batch in self._batches(last_step):
                began = time.monotonic()
                due = began - self._saved_at >= self._checkpoint_seconds
                requests = np.array([due, stop.is_set()], np.float32)
                loss, accuracy, any_due, any_stop = self._take_step(batch, requests, progress.step)
                self._count(loss, accuracy, time.monotonic() - began)
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update()
                figures = self._validate() if self.supervisor.is_due(progress.step) else {}
                if progress.step % self._pipeline.steps_per_epoch == 0:
                    self._end_epoch(figures)
                elif any_due or any_stop:
                    self._save()
                if any_stop:
                    raise KeyboardInterrupt(f"Saved step {progress.step}.")
        weights = self._model.network.get_weights()
        if last_step == self._plan.total_steps:
            weights = self.supervisor.state.handed_back(weights, self.supervisor.kept)
        self.float32_model.network.set_weights(weights)

    def trial_step(self) -> Callable[[], object]:
        """One step on the first batch, for timing. It changes the weights, and writes nothing."""
        batch, requests = next(self._batches(1)), np.zeros(2, np.float32)
        return lambda: self._take_step(batch, requests, self._plan.total_steps - 1)

    def _take_step(self, batch: Any, requests: np.ndarray, step: int) -> list[float]:
        state = self.supervisor.state
        self._apply_recoveries(state)
        steering = np.array([state.clean_share, *(state.offsets or [0])], np.float32)
        try:
            return self._step(batch, tf.constant(step), requests, steering).numpy().tolist()
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not self._model.uses_xla:
                raise
            raise UserError(
                f"XLA cannot compile this step ({first_line(error)}): give --noxla."
            ) from error

    def _apply_recoveries(self, state: checkpoints.Supervision) -> None:
        """These are constants of the step's graph, which is therefore traced again."""
        if (recoveries := (state.collapses, state.takes_more_steps)) == self._recoveries:
            return
        model = self._model
        if halvings := state.collapses - self._recoveries[0]:
            compat.schedule_of(model.optimizer).peak /= 2**halvings
        if state.takes_more_steps:
            model.pgd_steps = SAFE_PGD_STEPS
            model.pgd_step_size = default_step_size(model.threat.epsilon, SAFE_PGD_STEPS)
        self._recoveries, self._step = recoveries, tf.function(self._distributed_step)

    def _batches(self, last_step: int) -> Iterator[Any]:
        while self.progress.step < last_step:
            epoch = functools.partial(self._pipeline.rest_of_epoch, self.progress.step)
            batches = iter(self._strategy.distribute_datasets_from_function(epoch))
            per_epoch = self._pipeline.steps_per_epoch
            for _ in range(per_epoch - self.progress.step % per_epoch):
                yield next(batches)

    def _distributed_step(self, *arguments: Any) -> tf.Tensor:
        """Mean loss and accuracy, then how many replicas ask to save and how many to stop."""
        weights = self._plan.class_weights.astype(np.float32)

        def on_replica(
            fields: dict[str, tf.Tensor], step: tf.Tensor, requests: tf.Tensor, steering: tf.Tensor
        ) -> tf.Tensor:
            labels = fields["labels"]
            places = tf.cast(tf.range(labels.shape[0] or tf.size(labels)) + step % 1000, tf.float32)
            batch = Batch(
                **fields,
                weights=tf.gather(weights, labels),
                offsets=tf.zeros_like(places)[:, None] + steering[1:],
                stays_clean=places * _GOLDEN_RATIO % 1 < steering[0],
            )
            figures = self._model.update(batch, step, self._model.uses_xla)
            sums = tf.reduce_sum([figures["loss"], figures["accuracy"]], axis=1)
            return tf.concat([sums / self._pipeline.batch_size, requests], axis=0)

        return self._strategy.reduce("sum", self._strategy.run(on_replica, arguments), axis=None)

    def _count(self, loss: float, accuracy: float, seconds: float) -> None:
        progress = self.progress
        if not math.isfinite(loss):
            raise self._diverged("The loss")
        progress.step += 1
        progress.seconds += seconds
        for name, value in (("loss", loss), ("accuracy", accuracy)):
            progress.epoch_sums[name] = progress.epoch_sums.get(name, 0.0) + value
        if progress.step % max(_FEWEST_STEPS_APART, self._plan.total_steps // _MOST_POINTS) == 0:
            figures = {"batch_loss": loss, "batch_accuracy": accuracy}
            progress.batches.append({"step": progress.step, "time": time.time(), **figures})
            if self._is_chief and time.monotonic() - self._logged_at >= _LOG_SECONDS:
                self._write_history()

    def _write_history(self) -> None:
        history.write(self._run_dir, self.progress)
        self._logged_at = time.monotonic()

    def _end_epoch(self, validated: dict[str, float]) -> None:
        progress, per_epoch = self.progress, self._pipeline.steps_per_epoch
        figures = {name: total / per_epoch for name, total in progress.epoch_sums.items()}
        figures |= validated
        epoch = progress.step // per_epoch
        clock = {"seconds": round(progress.seconds, 1), "time": time.time()}
        progress.history.append({"epoch": epoch, "step": progress.step, **figures, **clock})
        progress.epoch_sums = {}
        if self._model.revives_units and progress.step < _REVIVAL_SHARE * self._plan.total_steps:
            revive_idle_units(self._model.network, self._model.optimizer, progress.step)
        self._save()
        if self._is_chief:
            self._write_history()
            shown = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
            log.info("Epoch %d/%s: %s", epoch, self._plan.config.epochs, shown)

    def _validate(self) -> dict[str, float]:
        if not self._plan.validation:
            return {}
        figures = self._validator(weights := self._finite_weights(), self._plan.validation)
        if earlier := self.supervisor.review(self.progress.step, figures, weights):
            self._model.network.set_weights(earlier)
        shares, names = self._plan.validation.shares, ("loss", "accuracy", WEAK_ATTACK)
        return {f"val_{name}": float(shares @ figures[name]) for name in names}

    def _save(self) -> None:
        weights = self._finite_weights()
        self.supervisor.judge(self.progress.step, weights)
        state = [np.asarray(variable.numpy()) for variable in self._optimizer_state]
        if self._is_chief:
            supervision = self.supervisor.state, self.supervisor.kept
            checkpoint = checkpoints.Checkpoint(self.progress, weights, state, *supervision)
            checkpoints.save(self._run_dir, checkpoint)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _finite_weights(self) -> list[np.ndarray]:
        weights = self._model.network.get_weights()  # Under Keras 2 all workers must take part.
        if not all(np.isfinite(array).all() for array in weights):
            raise self._diverged("A weight")
        return weights

    def _diverged(self, what: str) -> DivergedError:
        kept = f"step {self._saved_step} is kept" if self._saved_step else "none was saved"
        return DivergedError(
            f"{what} is not finite (NaN) at step {self.progress.step}; of good checkpoints, "
            f"{kept}. Try a lower --learning_rate or --beta in a new --output_dir."
        )
