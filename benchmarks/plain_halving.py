"""The baseline for `joint`: successive halving among the worst grid points, and nothing more."""

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.ascent import Step, ascend, cosine
from tf_crobust.attacks.candidates import Candidates

# Transforms kept per example, the steps that each takes, and the first step on the transform.
HEATS = ((48, 4, 0.0), (12, 10, 0.05), (3, 25, 0.05), (1, 50, 0.05))


def plain_halving(arena: Arena, survey: grid.Survey) -> None:
    starts = HEATS[0][0]

    def work(block: slice) -> Arrays:
        part = survey.of(survey.examples[block])
        transforms = part.transforms[np.argsort(-part.margin, axis=1)[:, :starts]]
        noise = arena.uniform(part.examples, [starts, *arena.image_shape], 0)
        field = Candidates.at(
            arena,
            np.repeat(part.examples, starts),
            transforms.reshape(-1, 3),
            noise.reshape(-1, *arena.image_shape),
        )
        for kept, steps, move in HEATS:
            field = field.standing(arena).best(kept)
            sizes = cosine(1.0, 0.02, steps)
            ascend(arena, field, [Step(arena.threat.epsilon * s, move=move * s) for s in sizes])
        return {"margin": field.margin}

    arena.in_blocks(survey.examples, work, starts)
