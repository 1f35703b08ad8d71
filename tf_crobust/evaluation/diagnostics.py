"""Signs that a figure may be too high, or may not mean what it seems to."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.findings import Finding, note
from tf_crobust.models.protocol import VERDICT_DRAWS, WRONG_SHARE


def of_clean_pass(pool: Pool, labels: np.ndarray, accuracy: float) -> Iterator[Finding]:
    """Warns of a randomised model, and of clean figures that say little."""
    if pool.model.randomised:
        yield Finding(
            "randomised",
            f"The model is randomised. Gradients were averaged over {pool.draws} draws, "
            f"and an image is wrong if {WRONG_SHARE:.0%} or more of {VERDICT_DRAWS} draws are.",
        )
    if pool.model.criterion.mistakes:  # The examination has seen the model on every class.
        return
    chance = 1 / pool.model.num_classes
    if accuracy <= chance + min(0.1, chance):
        yield Finding(
            "near_chance",
            f"Clean accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check the labels, and "
            "--input_range, --input_mean and --input_std.",
        )
    if len(np.unique(labels)) == 1 < len(labels):
        yield Finding(
            "one_class",
            "All the examples are of one class, on which a constant model would look robust.",
        )


def of_square(
    accuracy: dict[str, float], stages: Iterable[dict[str, Any]], count: int
) -> Iterator[Finding]:
    """Warns where a search without gradients did better than those with them."""
    missed = sum(record.get("by_square", 0) for record in stages)
    by_gradients = [accuracy[name] for name in ("pgd", "aaa", "apgd") if name in accuracy]
    if by_gradients and "square" in accuracy:
        missed = max(missed, round((min(by_gradients) - accuracy["square"]) * count))
    if missed >= max(2, 0.01 * count):
        yield Finding(
            "square_beats_gradients",
            f"Square, which uses no gradient, broke {missed} examples more than the gradient "
            "attacks. The model may mask its gradients: try a higher --effort or a --surrogate.",
        )


def of_audits(stages: Iterable[dict[str, Any]]) -> Iterator[Finding]:
    """Says what the long search found among the examples that the brief one dropped."""
    if audits := [record for record in stages if "audited" in record]:
        audited, missed, returned = (
            sum(record[name] for record in audits) for name in ("audited", "missed", "returned")
        )
        yield note(
            "audit",
            f"An audit searched {audited} of the examples that the brief search had dropped, and "
            f"broke {missed or 'none'} of them. The full search then took {returned} that were "
            "within reach of a break. An example counts once for each threat.",
        )


def of_draws(missed: Sequence[np.ndarray]) -> Iterator[Finding]:
    """Warns where chance found what `standard` had not. Each array lists such examples."""
    if missed:
        yield Finding(
            "draws_beat_attacks",
            f"Random changes broke {len(np.unique(np.concatenate(missed)))} image(s) that the "
            "attacks had missed. They count as broken, and a higher --effort may find more.",
        )


def of_levels(levels: int | None) -> Iterator[Finding]:
    """Says that the figures are for a narrower threat."""
    if levels:
        yield Finding(
            "pixel_levels",
            f"Only breaks that survive rounding to {levels} pixel levels count, so the figures may "
            "be higher than those for any pixel value.",
        )


def of_non_finite(count: int) -> Iterator[Finding]:
    """Warns of outputs that are NaN or infinite."""
    if count:
        yield Finding(
            "non_finite",
            f"The model gave non-finite outputs (NaN or infinity) {count} times; each is wrong.",
        )
