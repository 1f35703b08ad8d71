"""Act on each validation of a run: steer it, keep its best weights, and notice a collapse."""

import dataclasses
import functools
import logging

import keras
import numpy as np

from tf_crobust.data.arrays import as_unit
from tf_crobust.data.selection import class_sample
from tf_crobust.defenses import other_outputs
from tf_crobust.defenses.base import AT_RANDOM, FEW_STEPS, PGD_ALONE, WEAK_ATTACK
from tf_crobust.errors import DivergedError
from tf_crobust.training import class_balance
from tf_crobust.training.checkpoints import Supervision
from tf_crobust.training.guard import Guard, Verdicts
from tf_crobust.training.network_source import drop_in_source
from tf_crobust.training.plan import Plan
from tf_crobust.training.validation import Sample, Validator

log = logging.getLogger(__name__)

Figures = dict[str, np.ndarray]
Weights = list[np.ndarray]
_CHECKS, _FEWEST_STEPS_APART = 12, 10
# Before this step, and in a run's first quarter, one answer to everything is no sign of trouble.
_STEPS_TO_LEARN = 100
_MOST_COLLAPSES = 3
# With fewer validation images, a sound model may seem to have collapsed.
_FEWEST_IMAGES = 20
_ONE_ANSWER = 0.95
# By how much accuracy under few steps must exceed that under PGD: as that falls, and at any time.
_GAP_IN_A_FALL, _WIDE_GAP = 0.15, 0.4
# The share of its spread by which another output may move, and the images that measure it.
_MOST_DRIFT, _DRIFT_EXAMPLES = 0.25, 64


@dataclasses.dataclass
class Supervisor:
    """All that it remembers is in `state` and `kept`, which checkpoints hold.

    Args:
        kept: the weights to go back to. When hardening, they are the best so far.
    """

    plan: Plan
    validator: Validator
    state: Supervision = dataclasses.field(default_factory=Supervision)
    kept: Weights = dataclasses.field(default_factory=list)

    def is_due(self, step: int) -> bool:
        """Whether to validate after this step: each epoch, or a dozen times when hardening."""
        per_epoch, epochs = self.plan.pipeline.steps_per_epoch, self.plan.config.epochs or 1
        epoch, done = divmod(step, per_epoch)
        if not self.plan.is_guarded:
            return not done
        within = max(1, min(_CHECKS // epochs, per_epoch // _FEWEST_STEPS_APART))
        if done:
            return done * within % per_epoch < within
        return epoch * _CHECKS % epochs < _CHECKS

    def begin(self, weights: Weights) -> None:
        """Measures the model that the run starts from, if the run is to keep to that."""
        plan, state = self.plan, self.state
        if not (plan.validation and (plan.is_guarded or self._evens_a_trained_model)):
            return
        original = self.validator(weights, plan.validation)
        logits, shares = original["logits"], self._weighted_shares
        state.offsets = [0.0] * logits.shape[1]
        if self._evens_a_trained_model:
            state.offsets = class_balance.neutral_offsets(
                logits, self._labels, shares / shares.sum()
            ).tolist()
        if not plan.is_guarded:
            return
        state.original = np.array(_verdicts(original)).tolist()
        self.kept, state.has_learnt = weights, not self._is_constant(original)
        log.info("The original: %s", self._described(_verdicts(original)))
        # Our own runs hold these images out, but most users train on all that they have.
        if plan.has_test_split and not (plan.start and plan.start.training):
            on_test = self._clean_on_test(weights)
            if self._guard.was_trained_on(unseen := self._guard_on_test(on_test)):
                state.original_on_test = on_test.tolist()
                log.info(
                    "It seems to have been trained on these validation images, so the run keeps to "
                    "its %.1f%% on test images.",
                    100 * unseen.shares @ on_test,
                )

    def review(self, step: int, figures: Figures, weights: Weights) -> Weights | None:
        """Judges the weights of a step. Returns other ones if the run must go back to those."""
        state, is_last = self.state, step == self.plan.total_steps
        is_early = step < max(_STEPS_TO_LEARN, self.plan.total_steps / 4) and not state.has_learnt
        was_constant, state.was_constant = state.was_constant, self._is_constant(figures)
        if is_constant := state.was_constant:
            # A confident model often passes through one answer on its way to a robust one.
            may_pass = self.plan.is_guarded and not (was_constant or is_last)
            return None if is_early or may_pass else self._recover(step, is_last, is_constant)
        if not state.takes_more_steps and self._defeats_few_steps(figures):
            return self._recover(step, is_last, is_constant)
        state.has_learnt = step >= _STEPS_TO_LEARN or state.has_learnt
        if PGD_ALONE in figures:
            state.best_under_pgd = max(state.best_under_pgd, float(figures[PGD_ALONE].mean()))
        if self.plan.is_guarded:
            self._guard_against_loss(step, _verdicts(figures), weights)
        elif self.plan.recipe.adapts:
            self.kept, state.kept_step = weights, step
            state.clean_share = round(state.clean_share / 2, 1) * (state.clean_share > 0.1)
        return None

    def judge(self, step: int, weights: Weights) -> None:
        """Decides whether a model may be written from the checkpoint of this step."""
        is_guarded, is_last = self.plan.is_guarded, step == self.plan.total_steps
        cause = self._why_no_gain() if is_guarded else None
        cause = cause or self._moved_output(self.kept if is_guarded else weights, is_last)
        so_far = "" if is_last else f" by step {step} of {self.plan.total_steps}"
        self.state.refusal = cause and (
            f"Hardening gave no better model{so_far}, so none was written. {cause}"
        )
        if is_guarded and is_last and not cause:
            kept = self.state.kept_step
            log.info("Keeping step %d, the most robust within --max_clean_drop.", kept)

    def _why_no_gain(self) -> str | None:
        state = self.state
        if not state.kept_step:
            return (
                f"Each checkpoint that gained lost over {100 * self._limit:g} points of accuracy; "
                f"in the last of them, {state.last_loss}. Try more --epochs, a milder threat, a "
                "lower --learning_rate or a higher --max_clean_drop. If the original was trained "
                "on these validation images, its figure is too high: give the data a test split."
                if state.last_loss
                else "No checkpoint was clearly more robust on the validation images. Try more "
                "--epochs or --validation_examples, another --learning_rate, or another threat."
            )
        if not state.original_on_test:
            return None
        # Test images that are merely harder would have made the limit too wide.
        on_test = self._clean_on_test(self.kept)
        loss = self._guard_on_test(state.original_on_test).loss(Verdicts(on_test, on_test))
        return loss and f"On test images, {loss}. Try a lower --max_clean_drop."

    def _moved_output(self, weights: Weights, is_told: bool) -> str | None:
        if (original := self._original_with_other_outputs) is None:
            return None
        sample = self.plan.validation or class_sample(self.plan.source, "train")
        images, network = as_unit(sample[0][:_DRIFT_EXAMPLES]), self.validator.network
        network.set_weights(weights)
        for name, share in other_outputs.drift(original, network, images).items():
            moved = f"The output {name} has moved by {share:.0%} of its spread."
            if not share <= _MOST_DRIFT:
                return (
                    f"{moved} Lower --learning_rate, or leave such outputs out of the model that "
                    "you harden."
                )
            if is_told:
                log.info(moved)
        return None

    @functools.cached_property
    def _original_with_other_outputs(self) -> keras.Model | None:
        plan = self.plan
        if not plan.config.init_from or plan.is_pytorch or not drop_in_source(plan.config):
            return None
        has_others = other_outputs.independent_outputs(
            self.validator.network, plan.source.image_shape
        )
        return plan.starting_network() if has_others else None

    def _guard_against_loss(self, step: int, verdicts: Verdicts, weights: Weights) -> None:
        state, guard = self.state, self._guard
        loss, robustness = guard.loss(verdicts), guard.robustness(verdicts)
        if guard.has_gained(verdicts):
            state.last_loss = loss or state.last_loss
            if not loss and robustness >= state.kept_robustness:
                self.kept, state.kept_step, state.kept_robustness = weights, step, robustness
        state.clean_share = guard.next_clean_share(verdicts, state.clean_share)
        state.offsets = guard.next_offsets(verdicts, np.array(state.offsets)).tolist()
        steered = (
            f"; {loss}, so {state.clean_share:.0%} of the images now stay clean" if loss else ""
        )
        log.info("Step %d: %s%s", step, self._described(verdicts), steered)

    def _recover(self, step: int, is_last: bool, is_constant: bool) -> Weights | None:
        state, plan = self.state, self.plan
        trouble = f"At step {step} the model " + (
            "gives one answer to every image"
            if is_constant
            else "withstands the steps that it trains on, and not a few more"
        )
        goes_back = bool(self.kept) and (state.has_learnt or not is_constant)
        is_hopeless = state.collapses >= _MOST_COLLAPSES or (is_last and not goes_back)
        if not plan.is_guarded and (is_hopeless or not plan.recipe.adapts):
            remedy = (
                "a lower --learning_rate or a milder threat" if is_constant else "more --pgd_steps"
            )
            raise DivergedError(f"{trouble}. Try {remedy}, in a new --output_dir.")
        if is_constant:
            state.collapses += goes_back
            state.was_constant = not goes_back
            state.clean_share = min(0.75, state.clean_share + 0.25)
        state.takes_more_steps |= not is_constant
        remedy = "more clean images" if is_constant else "more steps of PGD"
        back = f", from the weights of step {state.kept_step}" if goes_back else ""
        log.warning(
            "%s. The run %s%s.", trouble, "ends" if is_last else f"goes on with {remedy}", back
        )
        return self.kept if goes_back else None

    def _is_constant(self, figures: Figures) -> bool:
        sizes = np.bincount(self._labels)
        if np.count_nonzero(sizes) < 2 or sizes.sum() < _FEWEST_IMAGES:
            return False
        by_answer = np.bincount(figures["logits"].argmax(axis=1), 1 / sizes[self._labels])
        return bool(by_answer.max() >= _ONE_ANSWER * by_answer.sum())

    def _defeats_few_steps(self, figures: Figures) -> bool:
        """Catastrophic overfitting (Wong et al., 2020)."""
        if FEW_STEPS not in figures or len(self._labels) < _FEWEST_IMAGES:
            return False
        under_few, under_pgd = figures[FEW_STEPS].mean(), figures[PGD_ALONE].mean()
        has_fallen = under_pgd < self.state.best_under_pgd / 2
        return bool(under_few - under_pgd > (_GAP_IN_A_FALL if has_fallen else _WIDE_GAP))

    def _described(self, verdicts: Verdicts) -> str:
        guard = self._guard
        clean, robust = guard.shares @ verdicts.clean, guard.robustness(verdicts)
        return f"{clean:.1%} clean, and {robust:.1%} under a quick attack"

    @property
    def _labels(self) -> np.ndarray:
        assert self.plan.validation is not None
        return self.plan.validation.labels

    @property
    def _weighted_shares(self) -> np.ndarray:
        assert self.plan.validation is not None
        return self.plan.validation.shares * self.plan.class_weights[self._labels]

    @property
    def _evens_a_trained_model(self) -> bool:
        config, weights = self.plan.config, self.plan.class_weights
        is_evened = config.class_weights == class_balance.BALANCED and np.ptp(weights) > 0
        return bool(config.init_from and self.plan.validation and is_evened)

    @property
    def _guard(self) -> Guard:
        plan = self.plan
        assert plan.validation is not None
        counted = self._weighted_shares * plan.criterion.counts(self._labels)
        guard = Guard(
            Verdicts(*np.array(self.state.original)),
            self._labels,
            plan.validation.shares,
            counted / (counted.sum() or 1),
            self._limit,
            self._class_names,
        )
        on_test = self.state.original_on_test
        return guard.knowing(self._guard_on_test(on_test)) if on_test else guard

    def _guard_on_test(self, original: np.ndarray | list[bool]) -> Guard:
        """It passes or fails one model, once, so its limit is wider by a standard error."""
        _, labels, shares = self._test_sample
        limit, verdicts = self._limit, Verdicts(np.array(original), np.array(original))
        limit += np.sqrt(limit * shares @ shares)
        return Guard(verdicts, labels, shares, shares, limit, self._class_names)

    def _clean_on_test(self, weights: Weights) -> np.ndarray:
        return self.validator(weights, self._test_sample, attacks=False)["accuracy"] > 0

    @functools.cached_property
    def _test_sample(self) -> Sample:
        return self.plan.test_sample()

    @property
    def _limit(self) -> float:
        return self.plan.config.max_clean_drop or 0.0

    @property
    def _class_names(self) -> list[str]:
        """One for each of the network's logits, which may outnumber the data's classes."""
        names = self.plan.class_names or []
        return [*names, *map(str, range(len(names), len(self.state.offsets)))]


def _verdicts(figures: Figures) -> Verdicts:
    robust = figures.get("proved", figures[WEAK_ATTACK])
    return Verdicts(figures["accuracy"] > 0, robust > 0, figures[AT_RANDOM] > 0)
