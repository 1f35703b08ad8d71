"""A job's output folder: one process at a time, one set of settings, and no one else's files."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import filelock

from tf_crobust import __version__
from tf_crobust.errors import UserError
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records
from tf_crobust.store.ownership import LEDGER, OwnedFolder
from tf_crobust.store.records import Record


@dataclasses.dataclass(frozen=True)
class JobKind:
    """How one kind of job, such as training, uses its folder.

    Args:
        record: the file that holds the job's settings.
        compared: the entries of that record that must be equal for a job to resume.
        products: the names that must be free before a new job begins.
        ignored: settings within the compared entries that may differ.
        final_record: a file that replaces `record` when the job has finished.
        shared: whether processes take turns in the folder. Otherwise a second one is refused.
    """

    record: str
    compared: Collection[str]
    products: Collection[str]
    ignored: Collection[str] = ()
    final_record: str | None = None
    shared: bool = False


class JobFolder(OwnedFolder):
    """A folder that is free for a job or already holds it. Any other is refused.

    Making one takes no lock and writes nothing; `job_folder` is for jobs that write.

    Attributes:
        stored: the record that the folder held, or None if the job is new.
    """

    def __init__(
        self, kind: JobKind, root: files.PathLike, record: Record, writes: bool = False
    ) -> None:
        super().__init__(root)
        self._kind, self._record, self.writes = kind, record, writes
        found = [name for name in (kind.final_record, kind.record) if name and self.has(name)]
        self.stored = records.read(self.path(found[0])) if found else None
        if self.stored is None:
            refuse_taken(root, kind.products)
            return
        # An entry that is null is one that an earlier release did not record.
        for entry in (name for name in kind.compared if self.stored.get(name, {}) is not None):
            pair = self.stored.get(entry), record[entry]
            if difference := next(records.differences(entry, *pair, kind.ignored), None):
                raise UserError(
                    f"{root} holds another run: {difference}. "
                    "Choose another --output_dir, or give the same settings to resume."
                )

    def begin(self) -> None:
        """Writes a new job's record. From then on, the folder refuses other settings."""
        if self.writes and self.stored is None:
            self.write_json(self._kind.record, {"format": 1, **self._record})


@contextlib.contextmanager
def job_folder(
    kind: JobKind, root: files.PathLike, record: Record, writes: bool = True
) -> Iterator[JobFolder]:
    """Locks a folder, refuses it if it holds other work, and removes half-written files of ours.

        with job_folder(THEORY, "runs/theory", {"settings": settings}) as folder:
            folder.begin()
            folder.write_csv("theory.csv", columns, rows)

    Args:
        writes: False for a worker, which only checks the folder that its chief has locked.
    """
    with locked(root, kind.shared) if writes else contextlib.nullcontext():
        folder = JobFolder(kind, root, record, writes)
        # A bucket has no lock, so a draft in a shared one may be another process's live work.
        if writes and (files.is_local(root) or not kind.shared):
            folder.sweep_drafts()
        yield folder


@contextlib.contextmanager
def locked(folder: files.PathLike, wait: bool = False) -> Iterator[None]:
    """Locks a local folder. The system releases the lock if this process is killed."""
    if not files.is_local(folder):
        yield
        return
    try:
        os.makedirs(os.path.join(folder, LEDGER), exist_ok=True)
        lock = filelock.FileLock(os.path.join(folder, LEDGER, ".lock"), timeout=-1 if wait else 0)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is working in {folder}: wait for it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot use {folder} as a folder ({error.strerror}): choose another --output_dir."
        ) from error
    try:
        yield
    finally:
        lock.release()


def refuse_differing_workers(strategy: Any, kind: JobKind, record: Record) -> None:
    """Stops all workers unless they have the same release, model, data and settings."""
    entries = {"release": __version__, "model": record.get("model")}
    entries |= {entry: record[entry] for entry in kind.compared}

    def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield name, value
        for key in value.keys() - set(kind.ignored) if isinstance(value, dict) else ():
            yield from flattened(key, value[key])

    def differ(value: Any) -> bool:
        digest = int(files.fingerprint(json.dumps(value))[:15], 16)
        return len(set(hardware.span_over_workers(strategy, digest))) > 1

    if not hardware.is_multi_worker(strategy):
        return
    pairs = sorted((pair for item in entries.items() for pair in flattened(*item)), key=str)
    if differ(pairs):
        names = sorted({name for name, _ in pairs})
        # Workers that list other settings could not take turns to compare them.
        odd = (name for name in names if differ([pair for pair in pairs if pair[0] == name]))
        what = "settings" if differ(names) else next(odd).replace("_fingerprint", "")
        raise UserError(
            f"The workers differ in their {what}: give each the same command and the same files."
        )


def refuse_taken(folder: files.PathLike, products: Collection[str]) -> None:
    """Stops a new job if the folder already has something of these names."""
    if taken := sorted(set(files.names_in(folder)) & set(products)):
        raise UserError(f"{folder} already holds {taken[0]}: choose another --output_dir.")
