"""A keras-tuner HyperModel that trains a defence and scores it under `standard`."""

import dataclasses
import logging
from typing import Any

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from tf_crobust.config import WITHOUT_BETA, AttackConfig, ModelConfig, TrainConfig, TuneConfig
from tf_crobust.data.classes import Classes
from tf_crobust.defenses import Defense
from tf_crobust.errors import DivergedError, NoGainError, UserError
from tf_crobust.evaluation.measurement import Job
from tf_crobust.evaluation.run import run_job
from tf_crobust.models.loading import load
from tf_crobust.report import Results
from tf_crobust.store import files, jobs, legacy
from tf_crobust.training import checkpoints
from tf_crobust.training.plan import Plan, make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.tuning import trials
from tf_crobust.tuning.trials import Candidate, Trial

log = logging.getLogger(__name__)

# The learning rate is searched within this factor of the recipe's.
_RATE_FACTOR = 4.0


class BetaHyperModel(keras_tuner.HyperModel):
    """Searches β, and the learning rate on request, for any of keras-tuner's tuners.

        hypermodel = BetaHyperModel(config, "runs/search", TuneConfig(objective="union"))
        keras_tuner.RandomSearch(hypermodel, hypermodel.objective, max_trials=4).search()

    Args:
        config: the training run of each trial; its `beta` is not used.
        directory: where the trials' runs are kept.
    """

    objective = keras_tuner.Objective("score", "max")

    def __init__(
        self,
        config: TrainConfig,
        directory: files.PathLike,
        search: TuneConfig | None = None,
        strategy: tf.distribute.Strategy | None = None,
        checkpoint_seconds: float = 300.0,
    ) -> None:
        super().__init__()
        if config.defense in WITHOUT_BETA:
            raise UserError(
                f"The {config.defense} defence has no β to search for: choose another --defense."
            )
        self.plan = make_plan(
            config.with_defense("all"), strategy, legacy.earlier_settings(directory)
        )
        self.search = search or TuneConfig()
        if self.plan.is_pytorch:
            raise UserError("A search scores SavedModels, so --init_from must be a Keras model.")
        self.directory, self._checkpoint_seconds = directory, checkpoint_seconds
        plan, count = self.plan, self.search.num_examples
        held_out = plan.config.validation_examples or 0
        # Without a test split, half of the validation split is kept back for the winner.
        if not (searched := min(count, held_out // (1 if plan.has_test_split else 2))):
            raise UserError("A search needs validation images: raise --validation_examples.")
        self.validation = plan.select("validation", searched)

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        """Tells keras-tuner the space, without building a model."""
        self.candidate(hp)

    def candidate(self, hp: keras_tuner.HyperParameters) -> Candidate:
        """The trial's values, to three digits."""
        search, config = self.search, self.plan.config
        assert config.learning_rate is not None and config.epochs is not None
        rate, rates = config.learning_rate, 3 if search.tune_learning_rate else 1

        def draw(name: str, low: float, high: float, grid_points: int) -> float:
            if search.tuner == "grid" or low == high:
                points = sorted({_rounded(x) for x in np.geomspace(low, high, grid_points)})
                return _rounded(hp.Choice(name, points))
            return _rounded(hp.Float(name, low, high, sampling="log"))

        beta = draw("beta", search.min_beta, search.max_beta, max(1, search.max_trials // rates))
        if search.tune_learning_rate:
            rate = draw("learning_rate", rate / _RATE_FACTOR, rate * _RATE_FACTOR, rates)
        return Candidate(
            beta, rate, min(config.epochs, hp.values.get("tuner/epochs", config.epochs))
        )

    def plan_of(self, candidate: Candidate) -> Plan:
        """The training run of a candidate."""
        return self.plan.with_settings(beta=candidate.beta, learning_rate=candidate.learning_rate)

    def build(self, hp: keras_tuner.HyperParameters) -> Defense:
        """The compiled defence for these values."""
        return self.plan_of(self.candidate(hp)).build_model()

    def fit(
        self, hp: keras_tuner.HyperParameters, model: Defense, *args: Any, **kwargs: Any
    ) -> dict[str, float]:
        """Trains on the config's data. Callbacks hear of one epoch, the last."""
        trial = self.try_out(self.candidate(hp), model)
        logs = {"score": trial.score}
        callbacks = keras.callbacks.CallbackList(kwargs.get("callbacks"), model=model)
        callbacks.on_train_begin()
        callbacks.on_epoch_end(trial.epochs - 1, logs)
        callbacks.on_train_end(logs)
        return logs

    def stored_trial(self, candidate: Candidate) -> Trial | None:
        """The stored trial. None if there is none, or if an outdated score can be redone."""
        trial = trials.read(candidate.record_path(self.directory))
        if trial is None or not trial.is_outdated:
            return trial
        latest = checkpoints.load_latest(files.join(candidate.folder(self.directory), "run"))
        steps = candidate.epochs * self.plan.pipeline.steps_per_epoch
        if latest is None or latest.progress.step > steps:
            log.warning("β = %g after %d epoch(s): %s", trial.beta, trial.epochs, trial.caution)
            return trial
        return None

    def try_out(self, candidate: Candidate, model: Defense) -> Trial:
        """Trains and scores a candidate, and stores its record."""
        with jobs.locked(candidate.folder(self.directory), wait=True):
            try:
                network = self.train(candidate, model)
            except (DivergedError, NoGainError) as error:
                status = "diverged" if isinstance(error, DivergedError) else "no_gain"
                trial = Trial(**vars(candidate), status=status, score=trials.DIVERGED_SCORE)
            else:
                stored = self.stored_trial(candidate)
                trial = stored or self._scored(candidate, network)
            trial.save(self.directory)
        return trial

    def train(self, candidate: Candidate, model: Defense) -> keras.Model:
        """Takes the candidate's run to its number of epochs, and returns the network."""
        run_dir = files.join(candidate.folder(self.directory), "run")
        plan = self.plan_of(candidate)
        return run_plan(plan, model, run_dir, self._checkpoint_seconds, candidate.epochs)

    @property
    def attacks(self) -> AttackConfig:
        """`standard` on the objective's threat."""
        search, seed = self.search, self.plan.config.seed
        errors = self.plan.config.errors
        return AttackConfig(
            threats=(search.objective,), effort=search.effort, seed=seed, errors=errors
        )

    def _measure(self, network: keras.Model, attacks: AttackConfig) -> Results:
        plan = self.plan
        model = dataclasses.replace(load(network), record=plan.record())
        examples = self.validation.images, self.validation.labels
        job = Job(
            model,
            *examples,
            plan.config.threat,
            attacks,
            ModelConfig(),
            None,
            Classes(plan.classes.names),
        )
        return run_job(job, None, plan.strategy)

    def _scored(self, candidate: Candidate, network: keras.Model) -> Trial:
        found = self._measure(network, self.attacks)
        clean = found.accuracy["clean"]
        robust = worth = found.searched.get(found.threat.key(self.search.objective), 0.0)
        if found.criterion.mistakes:  # False alarms would otherwise cost nothing.
            whole = self._measure(network, AttackConfig(("none",), random_draws=0))
            others = whole.verdicts["clean"][~found.criterion.counts(whole.verdicts["label"])]
            clean, worth = (
                whole.accuracy["clean"],
                robust * float(others.mean() if len(others) else 1),
            )
        # On unbalanced data, a network that has collapsed to one answer would otherwise win.
        is_constant = any(finding.kind == "constant_answer" for finding in found.findings)
        shortfall = self.search.min_clean_accuracy - clean
        status, score = ("below_floor", -shortfall) if shortfall > 0 else ("scored", worth)
        status, score = ("collapsed", trials.DIVERGED_SCORE) if is_constant else (status, score)
        tried = candidate.beta, candidate.learning_rate, candidate.epochs
        return Trial(*tried, status, score, clean, robust, found.warnings)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
