"""An evaluation's folder: resume in it, or find there that the work is done."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from tf_crobust import report, results
from tf_crobust.config import ATTACK_VERSION
from tf_crobust.errors import UserError
from tf_crobust.evaluation import journal
from tf_crobust.evaluation.measurement import Measurement
from tf_crobust.evaluation.verification import verify
from tf_crobust.models import identity
from tf_crobust.report import Results
from tf_crobust.runtime import hardware
from tf_crobust.runtime.interrupts import on_stop_signal
from tf_crobust.store import files, jobs, records
from tf_crobust.store.ownership import OwnedFolder

log = logging.getLogger(__name__)

_JOB = results.UNFINISHED
_PRODUCTS = (*results.ARRAYS, results.WITNESSES, results.PROOFS, report.PAGE)
# Models and data are known by their fingerprints, and no verdict depends on the batch size.
_FREE_SETTINGS = ("model", "surrogate", "data", "batch_size")
_UNCHANGED = {"label", "clean", "pgd", "rt"}
_COMPARED_APART = ("model_graph", "surrogate_graph", "search_fingerprint")


class ResultsFolder:
    """Refuses a folder that holds the work of other settings or of another model."""

    def __init__(self, folder: files.PathLike, measurement: Measurement) -> None:
        self._folder, self._measurement, self._identity = folder, measurement, measurement.identity
        self._is_chief = hardware.is_chief(measurement.strategy)

    def fill(self) -> Results:
        """Those that the folder holds, or else new ones, which it then holds with their page."""
        owned = OwnedFolder(self._folder)
        if self._holds(results.RECORD, ()):
            found = self._finished()
        else:
            begun = self._holds(_JOB, _PRODUCTS)
            owned.refuse_foreign(*results.ARRAYS, report.PAGE)
            with self._journal(begun) as pieces:
                found = self._measurement.run(pieces)
            if self._is_chief:
                found.save(self._folder, page=False)
        if self._is_chief:
            report.write_page({found.model_name: found}, owned.path(report.PAGE))
            if files.gfile.exists(owned.path(_JOB)):
                journal.clear(self._folder)
                owned.remove(_JOB)
        return found

    def _holds(self, name: str, products: Sequence[str]) -> bool:
        ignored = (*_FREE_SETTINGS, *_COMPARED_APART)
        return jobs.holds_same_job(
            self._folder, name, self._identity, self._identity, products, ignored
        )

    def _knows_models(self, name: str) -> bool:
        """Whether a record is certainly of these models. One of another model is refused."""
        stored, wanted = (
            records.read(files.join(self._folder, name)),
            self._identity["fingerprints"],
        )
        same = [identity.same_model(stored["fingerprints"], wanted, r) for r in identity.ROLES]
        if False in same:
            raise _another_model(self._folder)
        return all(same)

    def _finished(self) -> Results:
        stored = Results.load(self._folder)
        if self._knows_models(results.RECORD):
            log.info("%s has already finished.", self._folder)
            return stored
        if self._measurement.classifier.randomised:
            raise _another_model(
                self._folder, "a randomised model that cannot be told from this one"
            )
        log.info(
            "Nothing shows that %s is of this very model, so it is measured again.", self._folder
        )
        fresh = self._measurement.run(None).verdicts
        # Another version of the attacks breaks other examples of the very same model.
        names = fresh if stored.attack_version == ATTACK_VERSION else fresh.keys() & _UNCHANGED
        if not all(np.array_equal(fresh[name], stored.verdicts.get(name, ())) for name in names):
            raise _another_model(self._folder, "a model that gave other verdicts")
        job = self._measurement.job
        if names is not fresh and not verify(stored, job.model, job.images, job.labels):
            raise _another_model(self._folder, "a model that other images fooled")
        return stored

    @contextlib.contextmanager
    def _journal(self, begun: bool) -> Iterator[journal.Journal | None]:
        if self._is_chief:
            if not begun and files.names_in(files.join(self._folder, journal.FOLDER)):
                raise UserError(
                    f"{self._folder} already holds progress: choose another --output_dir."
                )
            OwnedFolder(self._folder).sweep_drafts()
            if not begun:
                OwnedFolder(self._folder).write_json(_JOB, {"format": 1, **self._identity})
        if begun and not self._knows_models(_JOB):
            log.info(
                "Nothing shows that %s is of this very model, so it starts afresh.", self._folder
            )
            yield None
            return
        pieces = journal.Journal(self._folder, self._is_chief)
        fewest, most = hardware.span_over_workers(self._measurement.strategy, len(pieces))
        if fewest != most:
            raise UserError("To resume, every worker must see the same --output_dir.")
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
