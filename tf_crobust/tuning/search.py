"""A search's folder: begin or resume it, then choose the winner, export it and score it once."""

import dataclasses
import logging
import os
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.config import TrainConfig, TuneConfig
from tf_crobust.data import training_images
from tf_crobust.errors import NoGainError, UserError
from tf_crobust.evaluation import evaluate_dataset
from tf_crobust.report import Results, figures, tables, words
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records, saving
from tf_crobust.store.jobs import JobFolder, JobKind, job_folder
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.training import exports, run
from tf_crobust.training.plan import refuse_unused_settings
from tf_crobust.tuning import heartbeats, trials, tuner
from tf_crobust.tuning.hypermodel import BetaHyperModel
from tf_crobust.tuning.trials import Candidate, Trial

log = logging.getLogger(__name__)

TABLE, PLOT, BEST, WINNER = "trials.csv", "trials.png", exports.WINNER_FOLDER, "winner.json"
SEARCH = JobKind(
    "search.json",
    compared=("settings", "search", "data", "starting_weights"),
    products=(TABLE, PLOT, BEST, WINNER, trials.FOLDER, tuner.PROPOSALS, *run.RUN.products),
    ignored=run.RUN.ignored,
)
_COLUMNS = (
    "beta",
    "learning_rate",
    "epochs",
    "clean_accuracy",
    "robust_accuracy",
    "score",
    "status",
    "attack_version",
)


@dataclasses.dataclass(frozen=True)
class Winner:
    """The best trial among `trials`, and its `results` on images that the search never saw."""

    trial: Trial
    results: Results
    model_dir: str
    trials: list[Trial]

    def __str__(self) -> str:
        rows = [
            [f"{t.beta:g}", f"{t.learning_rate:g}", t.epochs, *map(_cell, _accuracies(t)), t.status]
            for t in self.trials
        ]
        return str(tables.Table(["β", "Rate", "Epochs", "Clean", "Robust", "Status"], rows))


def _accuracies(trial: Trial) -> tuple[float | None, float | None]:
    return trial.clean_accuracy, trial.robust_accuracy


def _cell(fraction: float | None) -> str:
    return "" if fraction is None else tables.percent(fraction)


def tune(
    config: TrainConfig,
    search: TuneConfig,
    output_dir: files.PathLike,
    strategy: tf.distribute.Strategy | None = None,
    checkpoint_seconds: float = 300.0,
    worker_timeout: float = 120.0,
) -> Winner | None:
    """Searches, or resumes the search that `output_dir` holds. A keras-tuner worker returns None.

        tune(TrainConfig(DataConfig("mnist_5k"), ThreatModel(0.3)), TuneConfig(), "runs/search")

    Args:
        worker_timeout: the seconds of silence after which the chief takes a worker for dead.
    """
    if strategy and hardware.is_multi_worker(strategy):
        raise UserError("A search spreads over hosts by KERASTUNER_ORACLE_IP, not by TF_CONFIG.")
    is_new = not files.exists(output_dir, SEARCH.record)
    if is_new:
        refuse_unused_settings(config, [config.with_defense("all").defense])
    is_worker = tuner.role() == "worker"
    hardware.share_gpu_memory()
    hypermodel = BetaHyperModel(config, output_dir, search, strategy, checkpoint_seconds)
    if is_new:
        hypermodel.plan.refuse_unfit()
    record = hypermodel.plan.record() | {"search": records.plain(search)}
    del record["settings"]["beta"]
    with job_folder(SEARCH, output_dir, record, writes=not is_worker) as folder:
        folder.begin()
        folder.refuse_foreign(WINNER, TABLE, PLOT)
        if not folder.has(WINNER):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                searcher = tuner.Tuner(hypermodel, scratch)
                if is_worker:  # Once the chief answers, its record is there to compare with.
                    log.info("Waiting for the chief")
                    searcher.oracle.get_space()
                    if JobFolder(SEARCH, output_dir, record).stored is None:
                        raise UserError("A worker must share the chief's --output_dir.")
                searcher.run(worker_timeout)
        return None if is_worker else _conclude(hypermodel, folder)


def _conclude(hypermodel: BetaHyperModel, folder: OwnedFolder) -> Winner:
    best, best_dir = _choose(hypermodel, folder), OwnedFolder(folder.path(BEST))
    plan = hypermodel.plan_of(best)
    best_dir.refuse_foreign(saving.KERAS_FILE)
    if not best_dir.has(saving.KERAS_FILE):
        best_dir.write_json(saving.RUN_RECORD, plan.record())
        network = hypermodel.train(best, plan.build_model())
        best_dir.write_bytes(training_images.FILE, plan.training_images().as_bytes())
        exports.write_models(plan, network, best_dir.root, plan.record())
    results_dir = best_dir.path("results")
    found = Results.load(results_dir) if folder.has(WINNER) else _score(hypermodel, results_dir)
    summary = {"format": 1, "trial": dataclasses.asdict(best), "results": f"{BEST}/results"}
    folder.write_json(WINNER, summary)
    folder.remove(heartbeats.FOLDER)
    return Winner(best, found, best_dir.root, trials.read_all(folder.root))


def _choose(hypermodel: BetaHyperModel, folder: OwnedFolder) -> Trial:
    """The best trial of full length. Writes the table and the plot, even if there is none."""
    epochs = hypermodel.plan.config.epochs
    assert epochs is not None
    done = trials.read_all(folder.root)
    if not any(trial.epochs == epochs for trial in done):  # --max_trials cut Hyperband short.
        leader = max(done, key=lambda trial: (trial.epochs, trial.score))
        finished = Candidate(leader.beta, leader.learning_rate, epochs)
        hypermodel.try_out(finished, hypermodel.plan_of(finished).build_model())
        done = trials.read_all(folder.root)
    for caution in dict.fromkeys(trial.caution for trial in done if trial.is_outdated):
        log.warning("Of some trials: %s", caution)
    folder.write_csv(TABLE, _COLUMNS, map(dataclasses.asdict, done))
    whole = [trial for trial in done if trial.epochs == epochs and trial.has_model]
    if not whole and any(trial.status == "no_gain" for trial in done):
        raise NoGainError("No trial gave a better model: try more --epochs, or a lower --min_beta.")
    if not whole:
        raise UserError("Every full trial diverged: lower --learning_rate, in a new --output_dir.")
    betas, clean, robust = zip(*((trial.beta, *_accuracies(trial)) for trial in whole), strict=True)
    threat = words.THREAT_NAMES[hypermodel.search.objective]
    folder.write_bytes(PLOT, figures.trade_off(betas, clean, robust, threat))
    best = max(whole, key=lambda trial: (trial.score, trial.clean_accuracy))
    if best.status == "below_floor":
        raise UserError(
            f"No trial reached --min_clean_accuracy; the best had {best.clean_accuracy:.1%}. "
            f"{folder.path(TABLE)} lists them all."
        )
    if best.status == "collapsed":
        raise UserError(
            "Every full trial gives one answer to all images: lower β, or train longer."
        )
    if not best.score and len(whole) > 1:
        log.warning("No trial kept an example, so clean accuracy chose the winner: train longer.")
    return best


def _score(hypermodel: BetaHyperModel, results_dir: str) -> Results:
    """The winner, on images that neither training nor the search has seen."""
    plan, count = hypermodel.plan, hypermodel.search.num_examples
    chosen: dict[str, Any] = {"num_examples": count}
    if not plan.has_test_split:
        unseen = np.setdiff1d(plan.select("validation", None).places, hypermodel.validation.places)
        chosen = {"split": "validation", "indices": unseen[:count].tolist()}
    return evaluate_dataset(
        os.path.dirname(results_dir),
        records.plain(plan.config.data),
        vars(plan.config.threat),
        hypermodel.attacks,
        output_dir=results_dir,
        strategy=plan.strategy,
        **chosen,
    )
