"""Atomic reads and writes through `tf.io.gfile`, so that any path may lie in a `gs://` bucket."""

import contextlib
import csv
import hashlib
import io
import json
import os
import re
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.lib import format as npy

from tf_crobust.errors import UserError, explaining_full_tmpdir, first_line
from tf_crobust.store import spool

PathLike = str | os.PathLike[str]
gfile = tf.io.gfile
DRAFT_SUFFIX = ".draft"


def join(folder: PathLike, *names: str) -> str:
    """A path within a folder, which may lie in a bucket."""
    return "/".join([os.fspath(folder).rstrip("/"), *names])


def exists(folder: PathLike, *names: str) -> bool:
    """Whether there is a file or a folder at this path, or at these names below it."""
    check_scheme(folder)
    return gfile.exists(join(folder, *names) or folder)


def is_local(path: PathLike) -> bool:
    """Whether the path is on this machine's own file system."""
    return "://" not in os.fspath(path)


def check_scheme(path: PathLike) -> None:
    """Refuses a kind of address that this TensorFlow cannot open, such as `s3://`."""
    scheme = os.fspath(path).partition("://")[0]
    if not is_local(path) and scheme not in gfile.get_registered_schemes():
        raise UserError(
            f"TensorFlow cannot open {scheme}:// addresses, as in {path}: mount it as a folder, "
            "or use a disk or gs://."
        )


def absolute(path: PathLike) -> str:
    """The path as a record should hold it, to be found again from another folder."""
    check_scheme(path)
    return os.path.abspath(path) if is_local(path) and os.path.exists(path) else os.fspath(path)


def names_in(folder: PathLike) -> list[str]:
    """The sorted entries of a folder that are not hidden; none if the folder is missing."""
    names = gfile.listdir(folder) if gfile.isdir(folder) else []
    return sorted(name.rstrip("/") for name in names if not name.startswith("."))


def remove(path: PathLike) -> None:
    """Removes a file or a whole folder, if it is there."""
    with contextlib.suppress(tf.errors.NotFoundError):
        (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


@contextlib.contextmanager
def explaining_failure(path: PathLike) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a message."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise UserError(
            f"Cannot write {path}: {first_line(error).split('; ')[-1]}. "
            "What was saved before is intact; mend that and run the same command again."
        ) from error


@contextlib.contextmanager
def _draft_of(path: PathLike) -> Iterator[str]:
    """A hidden name beside `path`, which is removed unless the caller renames it."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    draft = join(folder or ".", f".{name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        with explaining_failure(path):
            gfile.makedirs(folder or ".")
            yield draft
    finally:
        remove(draft)


def write_bytes(path: PathLike, content: bytes | str) -> None:
    """Writes a file whole, or not at all."""
    with _draft_of(path) as draft:
        with gfile.GFile(draft, "wb") as file:
            file.write(content)
        gfile.rename(draft, path, overwrite=True)


def _refuse_missing(path: PathLike) -> None:
    if not gfile.exists(path) or gfile.isdir(path):
        raise UserError(f"There is no file at {path}.")


def read_bytes(path: PathLike) -> bytes:
    """A file's content."""
    _refuse_missing(path)
    with gfile.GFile(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder. If it fills up, the error says how to choose another TMPDIR."""
    with explaining_full_tmpdir(), tempfile.TemporaryDirectory(prefix="crobust-") as folder:
        yield folder


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[str]:
    """A local name for a library to write a file to; it then moves to `path` whole."""
    with explaining_failure(path), scratch_folder() as scratch:
        local = os.path.join(scratch, os.path.basename(path))
        yield local
        with _draft_of(path) as draft:
            gfile.copy(local, draft)
            gfile.rename(draft, path, overwrite=True)


def write_json(path: PathLike, value: Any) -> None:
    """Writes strict JSON in UTF-8."""
    write_bytes(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: PathLike) -> dict[str, Any]:
    """Reads one of our versioned records."""
    try:
        record = json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}.") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{path} was not written by tf_crobust; choose another folder.")
    check_format(path, record["format"], 1)
    return record


def check_format(path: PathLike, found: int, newest: int) -> None:
    """Refuses a format from a later release."""
    if found > newest:
        raise UserError(f"{path} has format {found}, from a later release: upgrade tf_crobust.")


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Writes an `.npz` by blocks. `np.savez` would keep all of a spooled array in memory."""
    with staged(path) as local, zipfile.ZipFile(local, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if array.nbytes <= spool.IN_MEMORY_BYTES or not array.ndim:
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                header = npy.header_data_from_array_1_0(array) | {"fortran_order": False}
                npy.write_array_header_1_0(member, header)
                for block in spool.blocks(array):
                    member.write(block.tobytes())


# What reading a damaged `.npz` may raise.
ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, OSError


class DamagedFileError(UserError):
    """An `.npz` that is cut short or fails its checksum."""


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """Reads an `.npz`. A large array is spooled, and is then read-only."""
    _refuse_missing(path)
    try:
        # A GFile cannot seek as zipfile does in a very short archive.
        with zipfile.ZipFile(path if is_local(path) else io.BytesIO(read_bytes(path))) as archive:
            return {
                entry.filename.removesuffix(".npy"): _read_array(archive, entry)
                for entry in archive.filelist
            }
    except ARCHIVE_ERRORS as error:
        raise DamagedFileError(f"{path} is damaged: {first_line(error)}.") from error


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as member:
        if entry.file_size <= spool.IN_MEMORY_BYTES:
            return npy.read_array(member, allow_pickle=False)
        npy.read_magic(member)
        shape, by_columns, dtype = npy.read_array_header_1_0(member)
        content = spool.Spool((), np.uint8)
        while block := member.read(spool.BLOCK_BYTES):
            content.append(np.frombuffer(block, np.uint8))
        return content.array().view(dtype).reshape(shape, order="F" if by_columns else "C")


def write_csv(path: PathLike, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes these columns of the rows. Text that a spreadsheet would run gets a leading quote."""

    def as_text(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return re.sub(r"^(?=\s*[=+\-@]|\t)", "'", cell.replace("\r", " "))

    text = io.StringIO()
    lines = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(as_text, line) for line in lines)
    write_bytes(path, text.getvalue())


def fingerprint(*parts: np.ndarray | bytes | str) -> str:
    """A digest of the parts, and of each array's type and shape."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            for block in spool.blocks(np.atleast_1d(part)):
                digest.update(np.ascontiguousarray(block).data)
        else:
            digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:32]
