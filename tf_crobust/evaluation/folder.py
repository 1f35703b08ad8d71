"""An evaluation's folder: resume in it, or find there that the work is done."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from tf_crobust import report, results
from tf_crobust.config import ATTACK_VERSION
from tf_crobust.errors import UserError
from tf_crobust.evaluation.measurement import Measurement
from tf_crobust.evaluation.verification.verify import verify
from tf_crobust.models import identity
from tf_crobust.report import Results
from tf_crobust.runtime import hardware
from tf_crobust.runtime.interrupts import on_stop_signal
from tf_crobust.store import files, journal
from tf_crobust.store.jobs import JobFolder, JobKind, job_folder

log = logging.getLogger(__name__)

EVALUATION = JobKind(
    results.UNFINISHED,
    compared=("settings", "fingerprints"),
    products=(*results.ARRAYS, results.WITNESSES, results.PROOFS, report.PAGE),
    # Models and data are compared by their fingerprints, and no verdict depends on the batch size.
    ignored=(
        *("model", "surrogate", "data", "batch_size", "model_fingerprint", "surrogate_fingerprint"),
        *("model_graph", "surrogate_graph", "search_fingerprint"),
    ),
    final_record=results.RECORD,
)
_SAME_IN_EVERY_VERSION = {"label", "clean", "pgd", "rt"}


def measure_in(output_dir: files.PathLike, measurement: Measurement) -> Results:
    """The results that the folder holds; or else new ones, which it stores with their page."""
    strategy = measurement.strategy
    is_chief = hardware.is_chief(strategy)
    with job_folder(EVALUATION, output_dir, measurement.identity, writes=is_chief) as folder:
        is_finished = bool(folder.stored and folder.has(results.RECORD))
        if len(set(hardware.span_over_workers(strategy, is_finished))) > 1:
            raise UserError("To resume, every worker must see the same --output_dir.")
        if is_finished:
            found = _finished(folder, measurement)
        else:
            folder.refuse_foreign(*results.ARRAYS, report.PAGE)
            with _journal(folder, measurement) as pieces:
                found = measurement.run(pieces)
            hardware.barrier(strategy)  # All must have read the parts.
            if is_chief:
                found.save(output_dir, page=False)
        if is_chief:
            report.write_page({found.model_name: found}, folder.path(report.PAGE))
            if folder.has(results.UNFINISHED):
                journal.clear(output_dir)
                folder.remove(results.UNFINISHED)
        return found


def _is_same_model(folder: JobFolder, measurement: Measurement) -> bool:
    """False if the fingerprints cannot tell. If they show another model, the folder is refused."""
    assert folder.stored
    stored, wanted = folder.stored["fingerprints"], measurement.identity["fingerprints"]
    same = [identity.same_model(stored, wanted, role) for role in identity.ROLES]
    if False in same:
        raise _another_model(folder.root)
    return all(same)


def _finished(folder: JobFolder, measurement: Measurement) -> Results:
    """The stored results, once it is certain that they are of this model."""
    stored, job = Results.load(folder.root), measurement.job
    if _is_same_model(folder, measurement):
        log.info("%s has already finished.", folder.root)
        return stored
    if measurement.classifier.randomised:
        raise _another_model(folder.root, "a randomised model that cannot be told from this one")
    log.info("Nothing shows that %s is of this very model, so it is measured again.", folder.root)
    fresh = measurement.run(None).verdicts
    # Another version of the attacks breaks other examples, so check its witnesses instead.
    is_current = stored.attack_version == ATTACK_VERSION
    names = fresh | stored.verdicts if is_current else fresh.keys() & _SAME_IN_EVERY_VERSION
    if not all(np.array_equal(fresh.get(n, ()), stored.verdicts.get(n, ())) for n in names):
        raise _another_model(folder.root, "a model that gave other verdicts")
    if not (is_current or verify(stored, job.model, job.images, job.labels)):
        raise _another_model(folder.root, "a model that other images fooled")
    return stored


@contextlib.contextmanager
def _journal(folder: JobFolder, measurement: Measurement) -> Iterator[journal.Journal | None]:
    """Begins or resumes the folder's journal, and flushes it if the work is interrupted."""
    if folder.writes and not folder.stored and files.names_in(folder.path(journal.FOLDER)):
        raise UserError(f"{folder.root} already holds progress: choose another --output_dir.")
    if folder.stored and not _is_same_model(folder, measurement) and folder.writes:
        log.info("Nothing shows that %s is of this very model, so it starts afresh.", folder.root)
        journal.clear(folder.root)
        folder.stored = None
    folder.begin()
    strategy = measurement.strategy
    hardware.barrier(strategy)
    pieces = journal.Journal(folder.root)
    seen = len(pieces) if folder.has(results.UNFINISHED) else -1
    if len(set(hardware.span_over_workers(strategy, seen))) > 1:
        log.warning("The workers do not see the same --output_dir, so each does all of the work.")
        yield None
        return
    if len(pieces):
        log.info("Resuming from %d finished pieces of work", len(pieces))
    try:
        with on_stop_signal(_interrupt):
            yield pieces
    except BaseException:
        pieces.flush()
        raise


def _another_model(folder: files.PathLike, what: str = "another model") -> UserError:
    return UserError(f"{folder} holds the evaluation of {what}: choose another --output_dir.")


def _interrupt() -> None:
    raise KeyboardInterrupt
