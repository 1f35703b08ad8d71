"""Make an evaluation's random draws again, and say where the stored figure is not theirs."""

from collections.abc import Callable, Iterator

import numpy as np

from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.config import AttackConfig
from tf_crobust.evaluation import random_draws
from tf_crobust.evaluation.plan import slices
from tf_crobust.results import AT_RANDOM, Results
from tf_crobust.results.means import mean_interval
from tf_crobust.store import spool
from tf_crobust.threat import Threat, ThreatModel


def problems(
    found: Results,
    threat: ThreatModel,
    pool: Pool,
    images: np.ndarray,
    margins_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rounding: float,
) -> Iterator[str]:
    """A draw whose margin is within `rounding` of zero may have gone either way."""
    assert found.random and found.random_accuracy is not None
    shares, draws = found.verdicts[AT_RANDOM], found.random["draws"]
    asked = {name: found.settings[name] for name in ("seed", "effort", "random_draws")}
    config = AttackConfig(**asked)
    if draws != random_draws.Amounts.of(config, threat, images.shape).draws:
        yield f"random: its settings do not call for {draws} draws of each image."
        return
    stored = found.random_accuracy, *found.random["interval"]
    if not np.allclose(stored, [shares.mean(), *mean_interval(shares)], 0, 1e-6):
        yield "random: the figure or its interval is not that of the verdicts."
    # Without noise or without transforms, the draws lie within a narrower threat too.
    kind = Threat.COMPOSITION if threat.space.moves else Threat.NOISE
    kind = kind if threat.epsilon else Threat.RT
    for name in (name for name in found.searched if Threat.named(name).contains(kind)):
        if (both := found.verdicts[f"robust_{name}"] & (shares < 1)).any():
            yield f"{name}: example {both.argmax()} is called robust, but a random draw breaks it."
    if pool.model.randomised:
        return
    fewest, most = np.zeros((2, len(shares)))
    for part in slices(images.shape):
        labels = found.verdicts["label"][part]
        data = pool, spool.read(images, part), labels, threat, config
        stage = Stage(*data, random_draws.STAGE, part.start)
        for draw in range(draws):
            drawn = random_draws.drawn_images(stage, stage.examples, draw).image
            copies = random_draws.copies_to_judge(drawn, found.settings["pixel_levels"])
            margin = np.min([margins_of(copy, labels) for copy in copies], axis=0)
            fewest[part] += margin < -rounding
            most[part] += margin < rounding
    if (differs := ~((fewest / draws <= shares) & (shares <= most / draws))).any():
        yield (
            f"random: {differs.sum()} example(s) are right on another share of their draws, such "
            f"as example {differs.argmax()}."
        )
