"""Act on each validation of a run: steer it, keep its best weights, and notice a collapse."""

import dataclasses
import logging

import numpy as np

from tf_crobust.defenses.base import FEW_STEPS, PGD_ALONE, WEAK_ATTACK
from tf_crobust.errors import DivergedError, NoGainError
from tf_crobust.training import class_balance
from tf_crobust.training.checkpoints import Supervision
from tf_crobust.training.guard import Guard, Verdicts
from tf_crobust.training.plan import Plan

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


@dataclasses.dataclass
class Supervisor:
    """All that it remembers is in `state` and `kept`, which checkpoints hold.

    Args:
        kept: the weights to go back to. When hardening, they are the best so far.
    """

    plan: Plan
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

    @property
    def needs_original(self) -> bool:
        """Whether the model that the run starts from is to be measured."""
        return self.plan.is_guarded or self._evens_a_trained_model

    def begin(self, original: Figures, weights: Weights) -> None:
        """Takes note of the model that the run starts from."""
        self.state.offsets = [0.0] * original["logits"].shape[1]
        if self._evens_a_trained_model:
            labels, shares = self._labels, self._weighted_shares
            offsets = class_balance.neutral_offsets(
                original["logits"], labels, shares / shares.sum()
            )
            self.state.offsets = offsets.tolist()
        if self.plan.is_guarded:
            self.state.original = [verdicts.tolist() for verdicts in _verdicts(original)]
            self.kept, self.state.has_learnt = weights, not self._is_constant(original)
            log.info("The original: %s", self._described(_verdicts(original)))

    def review(self, step: int, figures: Figures, weights: Weights) -> Weights | None:
        """Judges the weights of a step. Returns other ones if the run must go back to those."""
        state, is_last = self.state, step == self.plan.total_steps
        is_early = step < max(_STEPS_TO_LEARN, self.plan.total_steps / 4) and not state.has_learnt
        if is_constant := self._is_constant(figures):
            return None if is_early else self._recover(step, is_last, is_constant)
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

    def final_weights(self, last: Weights) -> Weights:
        """Those that the run hands back."""
        if not self.plan.is_guarded:
            return last
        state, limit = self.state, self._guard.limit
        if state.kept_step:
            log.info("Keeping step %d, the most robust within --max_clean_drop.", state.kept_step)
            return self.kept
        cause = (
            f"Each checkpoint that gained lost over {100 * limit:g} points of clean accuracy; in "
            f"the last of them, {state.last_loss}. Try more --epochs, a milder threat, a lower "
            "--learning_rate or a higher --max_clean_drop. If the original was trained on these "
            "validation images, its figure is too high: add images that it has not seen."
            if state.last_loss
            else "No checkpoint was clearly more robust on the validation images. Try more "
            "--epochs or --validation_examples, another --learning_rate, or another threat."
        )
        raise NoGainError(f"Hardening gave no better model, so none was written. {cause}")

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
        assert plan.validation is not None and plan.config.max_clean_drop is not None
        counted = self._weighted_shares * plan.criterion.counts(self._labels)
        return Guard(
            Verdicts(*np.array(self.state.original)),
            self._labels,
            plan.validation.shares,
            counted / (counted.sum() or 1),
            plan.config.max_clean_drop,
            plan.class_names or [*map(str, range(plan.source.num_classes))],
        )


def _verdicts(figures: Figures) -> Verdicts:
    return Verdicts(figures["accuracy"] > 0, figures.get("proved", figures[WEAK_ATTACK]) > 0)
