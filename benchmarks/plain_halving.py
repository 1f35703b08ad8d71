"""The baseline for `joint`: successive halving among the worst grid points, and nothing more."""

import numpy as np

from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.grid import Scan
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.slots import Start

# Transforms kept per example, the steps that each takes, and the first step on the transform.
HEATS = ((48, 4, 0.0), (12, 10, 0.05), (3, 25, 0.05), (1, 50, 0.05))


def plain_halving(context: Context, scan: Scan) -> None:
    starts = HEATS[0][0]

    def work(block: slice) -> Arrays:
        part = scan.of(scan.examples[block])
        transforms = part.transforms[np.argsort(-part.margin, axis=1)[:, :starts]]
        field = context.candidates(part.examples, transforms, Start.RANDOM)
        for kept, steps, move in HEATS:
            field = context.standing(field).best(kept)
            ascend(context, field, steps, move=move)
        return {}

    context.in_blocks(scan.examples, work, starts)
