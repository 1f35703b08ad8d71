"""How long a study will take, from a few timed steps."""

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.pool import Pool, slots_for
from tf_crobust.config import StudyConfig, TrainConfig
from tf_crobust.evaluation.logit_stability import PGD_STEPS
from tf_crobust.models.protocol import Model
from tf_crobust.report.tables import Table
from tf_crobust.runtime.progress import duration, progress_bar
from tf_crobust.store import files
from tf_crobust.study.rows import Row, Study
from tf_crobust.training import checkpoints
from tf_crobust.training.forecast import seconds_per_step

# Roughly what an example that withstands every attack costs, apart from the grid and PGD.
_GRADIENTS_PER_SURVIVOR = 1500
_FORWARDS_PER_GRADIENT = 2.5


def estimate(
    config: TrainConfig,
    grid: StudyConfig,
    output_dir: files.PathLike,
    strategy: tf.distribute.Strategy | None = None,
) -> str:
    """A table of the time that each row of this shard still needs. It writes nothing."""
    study = Study(config, grid, output_dir, strategy)
    untrained = {row.plan.config.defense: row.plan for row in study.rows if _steps_left(row)}
    timing = progress_bar(iterable=untrained.items(), desc="Timing", leave=False)
    step_seconds = {defense: seconds_per_step(plan) for defense, plan in timing}
    attacks, figures = _evaluation_seconds(study)
    seconds = np.array(
        [
            (
                _steps_left(row) * step_seconds.get(row.plan.config.defense, 0),
                attacks * row.needs_results,
                figures * row.needs_stability,
            )
            for row in study.rows
        ]
    )
    names = [row.name + " (done)" * row.is_done for row in study.rows]
    lines = [
        [name, *map(duration, times), duration(times.sum())]
        for name, times in zip([*names, "All rows"], [*seconds, seconds.sum(axis=0)], strict=True)
    ]
    return (
        f"{Table(['Row', 'Training', 'Attacks', 'Figures', 'In all'], lines)}\n\n"
        "The attacks' time is a rough ceiling: it depends on how many examples stand."
    )


def _steps_left(row: Row) -> int:
    if not row.needs_training:
        return 0
    latest = checkpoints.load_latest(row.folder)
    return row.plan.total_steps - (latest.progress.step if latest else 0)


def _evaluation_seconds(study: Study) -> tuple[float, float]:
    """For one row's attacks, and for its figures."""
    plan, grid, threat = study.plan, study.grid, study.plan.config.threat
    network = plan.new_network()

    def logits(images: tf.Tensor) -> tf.Tensor:
        return network(images, training=False)

    shape = (study.test_size, *plan.source.image_shape)
    pool = Pool(
        Model(logits, logits, plan.source.num_classes), slots_for(128, shape), plan.strategy
    )
    forward = pool.seconds_per_pass(shape[1:])
    gradient = _FORWARDS_PER_GRADIENT * forward
    points = len(threat.grid())
    gradients = 3 * grid.attack_pgd_steps + grid.effort * _GRADIENTS_PER_SURVIVOR
    plotted = min(grid.stability_examples, plan.source.size("test"))
    return (
        study.test_size * (2 * points * forward + gradients * gradient),
        plotted * points * (2 * forward + PGD_STEPS * gradient),
    )
