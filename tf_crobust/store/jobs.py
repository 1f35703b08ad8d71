"""Claim an output folder: one process at a time, and never over someone else's work."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import filelock

from tf_crobust.errors import UserError
from tf_crobust.store import files, records
from tf_crobust.store.ownership import LEDGER


@contextlib.contextmanager
def locked(folder: files.PathLike, wait: bool = False) -> Iterator[None]:
    """Holds the folder against other processes. The system lets go if this one is killed."""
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


def refuse_taken(folder: files.PathLike, products: Collection[str]) -> None:
    """Stops a new job if the folder already has something of these names."""
    if taken := sorted(set(files.names_in(folder)) & set(products)):
        raise UserError(f"{folder} already holds {taken[0]}: choose another --output_dir.")


def holds_same_job(
    folder: files.PathLike,
    record_name: str,
    record: dict[str, Any],
    compared: Collection[str],
    products: Collection[str],
    ignored: Collection[str] = (),
) -> bool:
    """Whether `folder` holds the job that `record` describes; False if it is free for it.

    Args:
        record_name: the file that describes the folder's job.
        compared: the entries of the record that make two jobs the same.
        products: the names that the job would write.
        ignored: settings within those entries that may differ.
    """
    path = files.join(folder, record_name)
    if not files.gfile.exists(path):
        refuse_taken(folder, products)
        return False
    stored, wanted = records.read(path), json.loads(json.dumps(record))
    for entry in compared:
        if change := _first_change(entry, stored.get(entry), wanted[entry], ignored):
            raise UserError(
                f"{folder} holds another run: {change}. "
                "Choose another --output_dir, or give the same settings to resume."
            )
    return True


def _first_change(name: str, stored: Any, wanted: Any, ignored: Collection[str]) -> str | None:
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return None if stored == wanted else f"its {name} is {stored}, not {wanted}"
    changes = (
        _first_change(key, stored.get(key), wanted[key], ignored)
        if key in wanted
        else f"its setting {key} is from a later release of tf_crobust"
        for key in {**wanted, **stored}
        if key not in ignored
    )
    return next(filter(None, changes), None)
