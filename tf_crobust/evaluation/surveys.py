"""Passes that describe a model: its clean verdicts, its gradients, and where it is weak."""

import math

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.threat import Threat

# The page's map is of as many examples as hold so many pixels, with so many steps along an axis.
# It has fewer steps for a larger image, where it would cost more than the attacks.
_MAPPED_PIXELS, _STEPS, _FEWER_STEPS = 1 << 15, 13, 5
# Gradients are masked if, of so many examples, this share has none, or if they help on less than
# that share, where chance would help on half.
_PROBED, _MOST_FLAT, _FEWEST_HELPED = 64, 0.25, 0.65
_OTHERS_RAN = "so searches that need none ran after each gradient attack, and count in it."


def clean_pass(stage: Stage, examples: np.ndarray) -> Arrays:
    """Each example's margin and predicted class, as it is."""

    def judged(rows: np.ndarray) -> Arrays:
        margin, predicted = stage.pool.judge(stage.clean(rows), stage.labels[rows])
        return {"margin": margin, "predicted": predicted}

    return stage.in_blocks(examples, lambda block: judged(examples[block]))


def weakness(stage: Stage, examples: np.ndarray) -> Arrays:
    """A sample's mean margin along each parameter alone, and over the shifts, broken or not."""
    pixels = math.prod(stage.image_shape)
    count = min(1, stage.config.effort) * _MAPPED_PIXELS / pixels
    steps = _STEPS if pixels <= _MAPPED_PIXELS else _FEWER_STEPS
    sample = examples[:: math.ceil(len(examples) / max(2, count))]
    others = [[1] * axis + [steps] for axis in np.flatnonzero(~stage.space.is_place)[3:]]
    transforms = np.vstack([*map(stage.space.lattice, ([steps], [1, steps, steps], *others))])
    margins = grid.scan(stage, sample, transforms, whole=True).margin
    return {
        "weakness_transforms": transforms,
        "weakness_margin": np.nan_to_num(margins, posinf=0).mean(axis=0),
        "weakness_examples": sample,
    }


def masking(runner: Runner, examples: np.ndarray) -> str | None:
    """A warning if gradients are missing, or point no better than at random."""
    if not runner.threat.epsilon or not len(examples):
        return None
    stage = runner.search("probe", Threat.NOISE, examples[:_PROBED], _probe)
    if (flat := np.mean(~stage.has_gradient[stage.examples])) >= _MOST_FLAT:
        return f"Gradients vanish or are missing on {flat:.0%} of a sample, {_OTHERS_RAN}"
    if (helped := np.mean(stage.outcome["helps"])) < _FEWEST_HELPED:
        return (
            f"A step up the gradient beats a step down it on only {helped:.0%} of a sample. The "
            f"gradients mislead, {_OTHERS_RAN}"
        )
    return None


def _probe(stage: Stage, examples: np.ndarray) -> Arrays:
    """Whether half a step up the gradient leads to a higher margin than half a step down."""

    def stepped(rows: np.ndarray, size: float) -> np.ndarray:
        start = stage.candidates(rows, stage.starts(rows), Start.CENTRE)
        points = ascend(stage, start, 0, size, size, reports=["point"])["point"]
        return stage.criterion.margin(stage.pool.logits(points), stage.labels[rows]).numpy()

    return stage.in_blocks(
        examples, lambda at: {"helps": stepped(examples[at], 0.5) > stepped(examples[at], -0.5)}
    )
