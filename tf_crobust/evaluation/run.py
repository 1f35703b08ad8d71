"""One evaluation, from arrays and a model to results, and the folder that it resumes in."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import __version__, files, hardware, report, results
from tf_crobust.attacks.engine import Engine, Passes
from tf_crobust.bounds.proofs import Proofs
from tf_crobust.config import ATTACK_VERSION, AttackConfig, ModelConfig
from tf_crobust.data.arrays import clean_images, clean_labels
from tf_crobust.data.examples import check_evaluated_size
from tf_crobust.errors import UserError
from tf_crobust.evaluation import certification, identity, journal, surrogates
from tf_crobust.evaluation.classifier import Classifier
from tf_crobust.evaluation.findings import Findings
from tf_crobust.evaluation.loading import Loaded, load
from tf_crobust.evaluation.stages import Bench
from tf_crobust.interrupts import on_stop_signal
from tf_crobust.results import Results
from tf_crobust.store import jobs, records
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.threat import THREATS, ThreatModel

log = logging.getLogger(__name__)

_JOB = f"{journal.FOLDER}/job.json"
_PRODUCTS = (results.VERDICTS, results.EXHIBITS, results.WITNESSES, results.PROOFS, report.PAGE)
# Models and data are known by their fingerprints, and no verdict depends on the batch size.
_FREE_SETTINGS = ("model", "surrogate", "data", "batch_size")
_COMPARED_APART = ("model_graph", "surrogate_graph", "search_fingerprint")


@dataclasses.dataclass(frozen=True)
class Job:
    """An evaluation with its data in hand.

    Args:
        data: where the examples came from, for `verify` to find them again.
        warnings: about the data.
        class_orders: for the flag of each other likely order, the new number of each class.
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
    class_orders: Mapping[str, np.ndarray] | None = None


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
        model: a SavedModel, a Keras file, a run's folder, a Keras model, or a function from a
            batch of images to class scores.
        images: [N, H, W, C], as uint8 or as floats from 0 to 1.
        threat: by default that of the run that made the model.
        surrogate: another model, whose gradients the attacks also try.
        output_dir: where to write the results, and to resume.
        **options: any field of `AttackConfig` or `ModelConfig`, such as `certify=True`.
    """
    for_model = {field.name for field in dataclasses.fields(ModelConfig)} & set(options)
    model_config = ModelConfig(**{name: options.pop(name) for name in for_model})
    config = AttackConfig(attacks, **options)  # type: ignore[arg-type]
    loaded = load(model, model_config.signature, config.certify)
    if threat is None and loaded.run_setting("threat"):
        threat = records.build(ThreatModel, loaded.run_setting("threat"))
    if not isinstance(threat, ThreatModel):
        raise UserError(f"threat must be a ThreatModel; got {threat!r}.")
    images = clean_images(images)
    check_evaluated_size(len(images), images.shape[1:])
    labels = clean_labels(labels, len(images))
    guide = None if surrogate is None else surrogates.load_like(surrogate, model_config)
    job = Job(loaded, images, labels, threat, config, model_config, guide, loaded.class_names)
    return run_job(job, output_dir, strategy)


def certify(
    model: Any,
    images: Any,
    labels: Any,
    threat: ThreatModel | None = None,
    threats: Sequence[str] = THREATS,
    cells: int = AttackConfig.cells,
    **options: Any,
) -> Proofs:
    """Proves examples robust over the whole continuum of transforms. No attack runs.

        certify("runs/certified", images, labels, threat).proved["composition"].mean()

    Args:
        model: a Keras model, its file, or a run's folder.
        cells: the most cells that one example may cost.
        **options: `output_dir`, to store the proofs and to resume, or any field of `ModelConfig`.
    """
    found = evaluate(
        model,
        images,
        labels,
        threat,
        ["none"],
        threats=threats,
        certify=True,
        cells=cells,
        **options,
    )
    assert found.proofs is not None
    return found.proofs


def run_job(
    job: Job, output_dir: files.PathLike | None, strategy: tf.distribute.Strategy | None
) -> Results:
    strategy = strategy or tf.distribute.get_strategy()
    is_chief = hardware.is_chief(strategy)
    holds_folder = jobs.locked(output_dir) if output_dir and is_chief else None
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
        self._prover = certification.prover_for(self._classifier) if job.config.certify else None
        self._classifier.refuse_other_conventions(job.class_orders)
        self._surrogate = None
        if job.surrogate:
            self._surrogate = surrogates.classifier_of(job.surrogate, self._classifier, *data)
        settings = {
            "threat": dataclasses.asdict(job.threat),
            **dataclasses.asdict(job.config),
            **dataclasses.asdict(self._classifier.config),
            "num_examples": len(job.labels),
            "model": job.model.path,
            "surrogate": job.surrogate and job.surrogate.path,
            "data": job.data,
        }
        fingerprints = {
            **self._classifier.fingerprints("model"),
            **dict.fromkeys(("surrogate_fingerprint", "surrogate_graph")),
            **(self._surrogate.fingerprints("surrogate") if self._surrogate else {}),
            "examples_fingerprint": files.fingerprint(job.images, job.labels),
            "search_fingerprint": identity.search_fingerprint(settings, ATTACK_VERSION),
        }
        self._identity: dict[str, Any] = {"settings": settings, "fingerprints": fingerprints}

    def run_in(self, folder: files.PathLike) -> Results:
        owned = OwnedFolder(folder)
        if self._holds(folder, results.RECORD, ()):
            found = self._finished(folder)
        else:
            begun = self._holds(folder, _JOB, _PRODUCTS)
            owned.refuse_foreign(results.VERDICTS, results.EXHIBITS, report.PAGE)
            with self._journal(folder, begun) as memory:
                found = self.run(memory)
            if self._is_chief:
                found.save(folder)
        if self._is_chief:
            report.write_page({self._job.model.name: found}, owned.path(report.PAGE))
            if files.gfile.exists(owned.path(_JOB)):
                journal.clear(folder)
                owned.remove(_JOB)
        return found

    def _holds(self, folder: files.PathLike, name: str, products: Sequence[str]) -> bool:
        ignored = (*_FREE_SETTINGS, *_COMPARED_APART)
        return jobs.holds_same_job(folder, name, self._identity, self._identity, products, ignored)

    def _knows_models(self, folder: files.PathLike, name: str) -> bool:
        """Whether a record is certainly of these models. One of another model is refused."""
        stored, wanted = records.read(files.join(folder, name)), self._identity["fingerprints"]
        same = [identity.same_model(stored["fingerprints"], wanted, r) for r in identity.ROLES]
        if False in same:
            raise _another_model(folder)
        return all(same)

    def _finished(self, folder: files.PathLike) -> Results:
        stored = Results.load(folder)
        if self._knows_models(folder, results.RECORD):
            log.info("%s has already finished.", folder)
            return stored
        if self._classifier.randomised:
            raise _another_model(folder, "a randomised model that cannot be told from this one")
        log.info("Nothing shows that %s is of this very model, so it is measured again.", folder)
        fresh = self.run(None).verdicts
        if not all(np.array_equal(fresh[name], stored.verdicts.get(name, ())) for name in fresh):
            raise _another_model(folder, "a model that gave other verdicts")
        return stored

    def run(self, memory: journal.Journal | None) -> Results:
        job = self._job
        engine = self._engine(self._classifier)
        guided = engine.guided_by(self._engine(self._surrogate)) if self._surrogate else None
        bench = Bench(
            engine, job.images, job.labels, job.threat, job.config, guided, memory, self._is_chief
        )
        prove = None
        if self._prover:
            prove = functools.partial(
                certification.prove_examples, bench, self._classifier, self._prover
            )
        findings = Findings(bench, prove)
        exhibits = findings.exhibits()
        return Results(
            num_examples=len(job.labels),
            accuracy=findings.accuracy,
            robust_accuracy=findings.robust_accuracy,
            passes={"forward": self._passes.forward, "gradient": self._passes.gradient},
            warnings=[
                *job.warnings,
                *self._classifier.warnings,
                *surrogates.warnings_of(self._surrogate),
                *findings.warnings,
            ],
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
            certified_accuracy=findings.certified_accuracy,
            proving=findings.proving,
            proofs=findings.proofs,
        )

    def _engine(self, classifier: Classifier) -> Engine:
        config, target = self._job.config, classifier.target(self._job.threat.epsilon)
        return Engine(target, config.batch_size, self._strategy, config.eot_samples, self._passes)

    @contextlib.contextmanager
    def _journal(self, folder: files.PathLike, begun: bool) -> Iterator[journal.Journal | None]:
        if self._is_chief:
            if not begun and files.names_in(files.join(folder, journal.FOLDER)):
                raise UserError(f"{folder} already holds progress: choose another --output_dir.")
            OwnedFolder(folder).sweep_drafts()
            if not begun:
                OwnedFolder(folder).write_json(_JOB, {"format": 1, **self._identity})
        if begun and not self._knows_models(folder, _JOB):
            log.info("Nothing shows that %s is of this very model, so it starts afresh.", folder)
            yield None
            return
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


def _another_model(folder: files.PathLike, what: str = "another model") -> UserError:
    return UserError(f"{folder} holds the evaluation of {what}: choose another --output_dir.")


def _interrupt() -> None:
    raise KeyboardInterrupt
