"""What a proof allows for the rounding of float32."""

import enum

import numpy as np

from tf_crobust.proofs.program import Pooling, Program, Rectifier, Scale, Sum, Weighted

# The most that one rounding changes a float32, as a share of it.
UNIT = 2.0**-24
# Covers the values that underflow, or are flushed to zero.
TINY = 1e-30
# Added to every reach, per pixel of the image's side. A float32 warp misplaces a read by less.
POSITION_SLACK = 1e-6
PIXEL_SLACK = 1e-6  # A bilinear read of values up to 1 rounds by less.
# What float32 may lose within one of our families after the resampling, such as a turn of the hue.
ADJUSTMENT_SLACK = 1e-5
# For the softmax after the logits.
MARGIN_SLACK = 1e-5
# The checker's bounds are a little tighter, which can tilt a ReLU's lines for the worse. So that it
# still confirms every proof, the prover adds this share of what those lines cost a margin.
CUSHION = 1e-3
# ONNX Runtime works a sigmoid out as a rational function, which is off by less than this.
PROBABILITY_SLACK = 1e-6


class Slack(enum.IntEnum):
    """How far a proof lets each sum be off. Proofs store it."""

    # The prover of 0.2 and 0.3 allowed 32 roundings, of which the checker demands 16.
    FIXED = 1
    WORST_CASE = 2


def worst_share(roundings: int) -> float:
    """Higham's γ: how far so many roundings of each term can move a sum, over its terms' sizes."""
    return roundings * UNIT / (1 - roundings * UNIT) if roundings * UNIT < 0.5 else np.inf


def roundings(program: Program) -> list[int]:
    """For each node, the most that the model rounds any one of its terms, in any order of its sums.

    Adding a zero rounds nothing, so only the weights that are not zero count.
    """
    counts = [0]
    for step, sources, _ in program.nodes[1:]:
        count = 0
        if isinstance(step, Weighted):
            count = step.roundings + (0 if isinstance(step, Scale) else terms_of(step.weights))
        elif isinstance(step, Pooling) and not step.is_max:
            count = step.size[0] * step.size[1] + 2
        elif isinstance(step, Rectifier) and step.leak:
            count = 1
        if isinstance(step, Sum) or (isinstance(step, Scale) and sources != (0,)):
            # A library may add these terms in among those of the sums before them.
            count += sum(counts[source] for source in sources) + len(sources)
            for source in filter(counts.__getitem__, sources):
                counts[source] = count
        counts.append(count)
    return counts


def terms_of(weights: np.ndarray) -> int:
    """The most weights that are not zero in any one place of the last axis."""
    return int(np.count_nonzero(weights.reshape(-1, weights.shape[-1]), axis=0).max())
