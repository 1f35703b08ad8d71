"""One evaluation, from arrays and a model to results, and the folder that it resumes in."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import __version__, files, folders, hardware, report, results
from tf_crobust.attacks.engine import Engine, Passes
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data.arrays import clean_images, clean_labels
from tf_crobust.data.examples import check_evaluated_size
from tf_crobust.errors import UserError
from tf_crobust.evaluation import journal
from tf_crobust.evaluation.classifier import Classifier
from tf_crobust.evaluation.findings import Findings
from tf_crobust.evaluation.loading import Loaded, load
from tf_crobust.evaluation.stages import Bench
from tf_crobust.interrupts import on_stop_signal
from tf_crobust.results import Results
from tf_crobust.threat import ThreatModel

log = logging.getLogger(__name__)

_JOB = f"{journal.FOLDER}/job.json"
_PRODUCTS = (results.VERDICTS, results.EXHIBITS, results.WITNESSES, report.PAGE)
# Models and data are known by their fingerprints, and no verdict depends on the batch size.
_FREE_SETTINGS = ("model", "surrogate", "data", "batch_size")


@dataclasses.dataclass(frozen=True)
class Job:
    """An evaluation with its data in hand.

    Args:
        data: where the examples came from, for `verify` to find them again.
        warnings: about the data.
    """

    model: Loaded
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    config: AttackConfig
    model_config: ModelConfig
    surrogate: Loaded | None = None
    class_names: list[str] | None = None
    data: dict[str, Any] | None = None
    warnings: Sequence[str] = ()


def evaluate(
    model: Any,
    images: Any,
    labels: Any,
    threat: ThreatModel | None = None,
    attacks: Sequence[str] = ("standard",),
    *,
    surrogate: Any = None,
    output_dir: files.PathLike | None = None,
    strategy: tf.distribute.Strategy | None = None,
    **options: Any,
) -> Results:
    """Attacks a model.

        evaluate("run/saved_model", images, labels, threat, ["pgd", "rt"]).accuracy["rt"]

    Args:
        model: a SavedModel, a `.keras` file, a run's folder, a Keras model, or a function from a
            batch of images to class scores.
        images: [N, H, W, C], as uint8 or as floats from 0 to 1.
        threat: by default that of the run that made the model.
        surrogate: another model, whose gradients the attacks also try.
        output_dir: where to write the results, and to resume.
        **options: any field of `AttackConfig` or `ModelConfig`.
    """
    for_model = {field.name for field in dataclasses.fields(ModelConfig)} & set(options)
    model_config = ModelConfig(**{name: options.pop(name) for name in for_model})
    config = AttackConfig(attacks, **options)  # type: ignore[arg-type]
    loaded = load(model, model_config.signature)
    if threat is None and loaded.run_setting("threat"):
        threat = ThreatModel(**loaded.run_setting("threat"))
    if not isinstance(threat, ThreatModel):
        raise UserError(f"threat must be a ThreatModel; got {threat!r}.")
    images = clean_images(images)
    check_evaluated_size(len(images), images.shape[1:])
    labels = clean_labels(labels, len(images))
    guide = None if surrogate is None else load(surrogate)
    job = Job(loaded, images, labels, threat, config, model_config, guide, loaded.class_names)
    return run_job(job, output_dir, strategy)


def run_job(
    job: Job, output_dir: files.PathLike | None, strategy: tf.distribute.Strategy | None
) -> Results:
    strategy = strategy or tf.distribute.get_strategy()
    is_chief = hardware.is_chief(strategy)
    holds_folder = folders.locked(output_dir) if output_dir and is_chief else None
    with holds_folder or contextlib.nullcontext(), hardware.full_precision():
        evaluation = _Evaluation(job, strategy)
        found = evaluation.run_in(output_dir) if output_dir else evaluation.run(None)
        # A worker that left now would look to the others like a failure.
        hardware.span_over_workers(strategy, 0)
        return found


class _Evaluation:
    def __init__(self, job: Job, strategy: tf.distribute.Strategy) -> None:
        self._job, self._strategy, self._passes = job, strategy, Passes()
        self._began, self._is_chief = time.monotonic(), hardware.is_chief(strategy)
        data = job.images, job.labels, job.config.batch_size, self._passes
        self._classifier = Classifier(job.model, job.model_config, *data)
        self._surrogate = Classifier(job.surrogate, ModelConfig(), *data) if job.surrogate else None
        if self._surrogate and self._surrogate.num_classes != self._classifier.num_classes:
            raise UserError("--surrogate must have the same classes as the model.")
        self._identity: dict[str, Any] = {
            "settings": {
                "threat": dataclasses.asdict(job.threat),
                **dataclasses.asdict(job.config),
                **dataclasses.asdict(self._classifier.config),
                "num_examples": len(job.labels),
                "model": job.model.path,
                "surrogate": job.surrogate and job.surrogate.path,
                "data": job.data,
            },
            "fingerprints": {
                "model_fingerprint": self._classifier.fingerprint,
                "surrogate_fingerprint": self._surrogate and self._surrogate.fingerprint,
                "examples_fingerprint": files.fingerprint(job.images, job.labels),
            },
        }

    def run_in(self, folder: files.PathLike) -> Results:
        record = {"format": 1, **self._identity}

        def holds(name: str, products: Sequence[str]) -> bool:
            return folders.holds_same_job(
                folder, name, record, list(self._identity), products, _FREE_SETTINGS
            )

        if holds(results.RECORD, ()):
            log.info("%s has already finished.", folder)
            found = Results.load(folder)
        else:
            begun = holds(_JOB, _PRODUCTS)
            with self._journal(folder, begun) as memory:
                if self._is_chief and not begun:
                    files.write_json(files.join(folder, _JOB), record)
                found = self.run(memory)
            if self._is_chief:
                found.save(folder)
        if self._is_chief:
            report.write_page({self._job.model.name: found}, files.join(folder, report.PAGE))
            if files.gfile.exists(files.join(folder, _JOB)):
                files.remove(files.join(folder, journal.FOLDER))
        return found

    def run(self, memory: journal.Journal | None) -> Results:
        job = self._job
        engine = self._engine(self._classifier)
        guided = engine.guided_by(self._engine(self._surrogate)) if self._surrogate else None
        bench = Bench(
            engine, job.images, job.labels, job.threat, job.config, guided, memory, self._is_chief
        )
        findings = Findings(bench)
        exhibits = findings.exhibits()
        return Results(
            num_examples=len(job.labels),
            accuracy=findings.accuracy,
            robust_accuracy=findings.robust_accuracy,
            passes={"forward": self._passes.forward, "gradient": self._passes.gradient},
            warnings=[*job.warnings, *self._classifier.warnings, *findings.warnings],
            stages=findings.stages,
            curves=findings.curves,
            witness_sets=findings.witness_sets,
            class_names=job.class_names,
            training=job.model.training,
            **self._identity,
            versions={
                "tf_crobust": __version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
            },
            seconds=round(time.monotonic() - self._began, 1),
            verdicts={"label": job.labels, **findings.verdicts},
            exhibits=exhibits,
            witnesses=findings.witnesses,
        )

    def _engine(self, classifier: Classifier) -> Engine:
        config, target = self._job.config, classifier.target(self._job.threat.epsilon)
        return Engine(target, config.batch_size, self._strategy, config.eot_samples, self._passes)

    @contextlib.contextmanager
    def _journal(self, folder: files.PathLike, begun: bool) -> Iterator[journal.Journal]:
        if self._is_chief:
            if not begun and files.names_in(files.join(folder, journal.FOLDER)):
                raise UserError(f"{folder} already holds progress: choose another --output_dir.")
            for subfolder in ("", journal.FOLDER, results.WITNESSES):
                folders.sweep_drafts(files.join(folder, subfolder))
        memory = journal.Journal(folder, self._is_chief)
        fewest, most = hardware.span_over_workers(self._strategy, len(memory))
        if fewest != most:
            raise UserError("To resume, every worker must see the same --output_dir.")
        if len(memory):
            log.info("Resuming from %d finished pieces of work", len(memory))
        try:
            with on_stop_signal(_interrupt):
                yield memory
        except BaseException:
            memory.flush()
            raise


def _interrupt() -> None:
    raise KeyboardInterrupt
