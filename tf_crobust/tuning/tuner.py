"""Drive one of keras-tuner's oracles: alone, as its chief, or as a worker.

keras-tuner does not write its state atomically, and its grid oracle does not keep all of it. So
its state is thrown away: a resumed search asks a new oracle again, and answers from our records.
"""

import logging
import os
import threading
import time
from typing import Any

import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner

from tf_crobust.errors import UserError
from tf_crobust.runtime.memory import releasing_graphs
from tf_crobust.store import files, records
from tf_crobust.store.ownership import claim_file
from tf_crobust.tuning import heartbeats
from tf_crobust.tuning.hypermodel import BetaHyperModel

log = logging.getLogger(__name__)

PROPOSALS = "proposals.json"


def role() -> str:
    """`alone`, `chief` or `worker`, from keras-tuner's environment variables."""
    if "KERASTUNER_ORACLE_IP" not in os.environ:
        return "alone"
    for name in ("KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID"):
        if name not in os.environ:
            raise UserError(f"KERASTUNER_ORACLE_IP is set, so {name} must be set too.")
    return "chief" if "chief" in os.environ["KERASTUNER_TUNER_ID"] else "worker"


class Tuner(BaseTuner):
    """keras-tuner's loop, alone or as one of several processes."""

    def __init__(self, hypermodel: BetaHyperModel, scratch: str) -> None:
        super().__init__(_make_oracle(hypermodel), hypermodel, scratch, "oracle")

    def _activate_all_conditions(self) -> None:
        """The space has no conditions, so no model need be built to find them."""

    def run(self, worker_timeout: float) -> None:
        """Serves trials as the chief, or works on them, until the search ends."""
        if role() == "chief":
            self._serve(worker_timeout)
        elif role() == "worker":
            with heartbeats.beating(self.hypermodel.directory, self.tuner_id, worker_timeout):
                self._work()
        else:
            self._work()

    def run_trial(self, trial: Any) -> dict[str, float]:
        """Scores one trial, unless its record is there already."""
        hypermodel, hp = self.hypermodel, trial.hyperparameters
        candidate = hypermodel.candidate(hp)
        if stored := hypermodel.stored_trial(candidate):
            log.info("Trial %s was done before: β = %g", trial.trial_id, stored.beta)
            return {"score": stored.score}
        log.info(
            "Trial %s: β = %g, learning rate %g, %d epoch(s)",
            trial.trial_id,
            *vars(candidate).values(),
        )
        with releasing_graphs():
            scores = hypermodel.fit(hp, hypermodel.build(hp))
        log.info("Trial %s scored %.4f", trial.trial_id, scores["score"])
        return scores

    def _work(self) -> None:
        while (status := self._take_turn(self.tuner_id)) != "STOPPED":
            if status == "IDLE":
                time.sleep(1)

    def _take_turn(self, tuner_id: str) -> str:
        """Runs one trial. An error ends the search, where keras-tuner would skip the trial."""
        trial = self.oracle.create_trial(tuner_id)
        if trial.status == "RUNNING":
            self.oracle.update_trial(trial.trial_id, self.run_trial(trial))
            trial.status = "COMPLETED"
            self.oracle.end_trial(trial)
        return trial.status

    def _serve(self, worker_timeout: float) -> None:
        """Hands out trials, and runs a dead worker's, for which keras-tuner would wait for ever."""
        log.info("Waiting for workers")
        server = threading.Thread(target=self.search, daemon=True)
        server.start()
        watch = heartbeats.Watch(self.hypermodel.directory, worker_timeout)
        while self.oracle.tuner_ids or not self.oracle.trials:
            if not server.is_alive() and not self.oracle.trials:
                raise UserError("The chief cannot listen: check KERASTUNER_ORACLE_IP and _PORT.")
            time.sleep(0.5)
            for tuner_id in filter(watch.is_silent, list(self.oracle.tuner_ids)):
                if tuner_id in self.oracle.ongoing_trials:
                    log.warning("%s has gone silent, so the chief stands in for it.", tuner_id)
                self._take_turn(tuner_id)


def _make_oracle(hypermodel: BetaHyperModel) -> Any:
    search, config, oracles = hypermodel.search, hypermodel.plan.config, keras_tuner.oracles
    common = {"objective": hypermodel.objective, "seed": config.seed + 1}  # 0 would mean no seed.
    if search.tuner == "hyperband":
        assert config.epochs is not None
        factor = 3 if config.epochs >= 3 else 2
        oracle = oracles.HyperbandOracle(max_epochs=config.epochs, factor=factor, **common)
    elif search.tuner == "bayesian":
        oracle = _ReplayedBayesianOracle(files.join(hypermodel.directory, PROPOSALS), **common)
    else:
        kinds = {"random": oracles.RandomSearchOracle, "grid": oracles.GridSearchOracle}
        oracle = kinds[search.tuner](**common)
    oracle.max_trials, oracle.verbose = search.max_trials, 0
    return oracle


class _ReplayedBayesianOracle(keras_tuner.oracles.BayesianOptimizationOracle):
    """Its proposals depend on the order in which workers finish, so they are kept."""

    def __init__(self, path: str, **options: Any) -> None:
        super().__init__(**options)
        self._path = path
        self._proposals = records.read(path)["proposals"] if files.exists(path) else []

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        answer = super().populate_space(trial_id)
        if len(self.trials) < len(self._proposals):
            return {"status": "RUNNING", "values": self._proposals[len(self.trials)]}
        if answer["values"]:
            self._proposals.append({name: float(x) for name, x in answer["values"].items()})
            files.write_json(claim_file(self._path), {"format": 1, "proposals": self._proposals})
        return answer
