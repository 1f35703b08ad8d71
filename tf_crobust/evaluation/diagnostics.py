"""Signs that a figure may be too high, or may not mean what it seems to, as plain sentences."""

from collections.abc import Iterable, Iterator

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.box import Box
from tf_crobust.attacks.engine import VERDICT_DRAWS, WRONG_SHARE
from tf_crobust.attacks.objectives import Objective
from tf_crobust.evaluation.stages import Bench, Stage

_PROBED = 64
_SQUARE_STEPS_IN = "so Square, which needs none, ran after each gradient attack and counts in it."


def of_clean_pass(bench: Bench, correct: np.ndarray) -> Iterator[str]:
    target, accuracy = bench.engine.target, correct.mean()
    if target.randomised:
        yield (
            f"The model is randomised. Gradients were averaged over {bench.engine.draws} draws, "
            f"and an image is wrong if {WRONG_SHARE:.0%} or more of {VERDICT_DRAWS} draws are."
        )
    chance = 1 / target.num_classes
    if accuracy <= chance + min(0.1, chance):
        yield (
            f"Clean accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check the labels, and "
            "--input_range, --input_mean and --input_std."
        )
    if len(np.unique(bench.labels)) == 1 < len(bench.labels):
        yield "All the examples are of one class, on which a constant model would look robust."


def of_gradients(bench: Bench, examples: np.ndarray) -> str | None:
    """A warning if gradients are missing, or point no better than at random."""
    if not bench.threat.epsilon or not len(examples):
        return None

    def probe(arena: Arena, rows: np.ndarray) -> Arrays:
        return arena.in_blocks(rows, lambda block: _try_gradients(arena, rows[block]))

    seen = bench.run("probe", examples[:_PROBED], probe).value
    if (flat := seen["flat"].mean()) >= 0.25:
        return f"Gradients vanish or are missing on {flat:.0%} of a sample, {_SQUARE_STEPS_IN}"
    if (helped := seen["helped"].mean()) < 0.65:
        return (
            f"A step up the gradient beats a step down it on only {helped:.0%} of a sample. The "
            f"gradients mislead, {_SQUARE_STEPS_IN}"
        )
    return None


def _try_gradients(arena: Arena, examples: np.ndarray) -> Arrays:
    clean, labels, epsilon = arena.clean(examples), arena.labels[examples], arena.threat.epsilon
    signs = np.sign(arena.engine.slope(clean, labels, Objective()).gradient)
    box = Box.around(clean, epsilon)
    up, down = (
        arena.engine.read(box.clip(clean + size * signs), labels).margin
        for size in (epsilon / 2, -epsilon / 2)
    )
    return {"flat": ~signs.any(axis=(1, 2, 3)), "helped": up > down}


def of_square(accuracy: dict[str, float], standard: Iterable[Stage], count: int) -> Iterator[str]:
    """Warns where a search without gradients did better than those with them."""
    records = [stage.record for stage in standard]
    missed = sum(record["broken"] for record in records if record["name"].startswith("square"))
    by_gradients = [accuracy[name] for name in ("pgd", "aaa", "apgd") if name in accuracy]
    if by_gradients and "square" in accuracy:
        missed = max(missed, round((min(by_gradients) - accuracy["square"]) * count))
    if missed >= max(2, 0.01 * count):
        yield (
            f"Square, which uses no gradient, broke {missed} examples more than the gradient "
            "attacks. The model may mask its gradients: try a higher --effort or a --surrogate."
        )


def of_non_finite(count: int) -> Iterator[str]:
    if count:
        yield f"The model gave non-finite outputs (NaN or infinity) {count} times; each is wrong."
