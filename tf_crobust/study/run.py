"""Work through the rows of a study."""

import dataclasses
import logging

import tensorflow as tf

from tf_crobust import report
from tf_crobust.config import StudyConfig, TrainConfig
from tf_crobust.errors import DivergedError, NoGainError
from tf_crobust.evaluation import evaluate_dataset, measure_stability
from tf_crobust.runtime import hardware
from tf_crobust.runtime.memory import releasing_graphs
from tf_crobust.store import files, records
from tf_crobust.store.jobs import job_folder
from tf_crobust.study.rows import STUDY, Row, Study
from tf_crobust.training.run import run_plan

log = logging.getLogger(__name__)


def run_study(
    config: TrainConfig,
    grid: StudyConfig,
    output_dir: files.PathLike,
    strategy: tf.distribute.Strategy | None = None,
    checkpoint_seconds: float = 300.0,
) -> str | None:
    """Finishes this shard's rows. The chief returns the table of all the rows in the folder.

    run_study(TrainConfig(DataConfig("mnist"), ThreatModel(0.3)), StudyConfig(), "runs/study")
    """
    study = Study(config, grid, output_dir, strategy)
    is_chief = hardware.is_chief(study.plan.strategy)
    with job_folder(STUDY, output_dir, study.record, writes=is_chief) as folder:
        folder.begin()
    table, diverged = None, []
    for number, row in enumerate(study.rows, 1):
        log.info("Row %d/%d: %s%s", number, len(study.rows), row.name, ", done" * row.is_done)
        if row.is_done:
            continue
        try:
            with releasing_graphs():
                _finish(study, row, checkpoint_seconds)
        except (DivergedError, NoGainError) as error:
            log.warning("%s: %s", row.name, error)
            diverged.append(row.name)
            continue
        if is_chief:
            table = report.compare([output_dir], output_dir)
    if diverged:
        raise DivergedError(f"The table lacks {', '.join(diverged)}, as training failed.")
    return table or (report.compare([output_dir], output_dir) if is_chief else None)


def _finish(study: Study, row: Row, checkpoint_seconds: float) -> None:
    plan, grid = row.plan, study.grid
    if row.needs_training:
        run_plan(plan, plan.build_model(), row.folder, checkpoint_seconds)
    if row.needs_results:
        evaluate_dataset(
            row.folder,
            records.plain(plan.config.data),
            {"transforms": plan.config.threat.transforms},  # The run's record holds no code.
            config=dataclasses.replace(grid.attack_config(), errors=plan.config.errors),
            num_examples=grid.num_examples,
            output_dir=row.folder,
            strategy=plan.strategy,
        )
    if row.needs_stability and hardware.is_chief(plan.strategy):
        examples = plan.select("test", grid.stability_examples)[:2]
        measure_stability(row.folder, *examples, plan.config.threat).save(row.folder)
