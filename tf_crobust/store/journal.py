"""Keep an evaluation's finished pieces of work on disk, so that a stopped one resumes."""

import functools
import time
import uuid

import numpy as np

from tf_crobust import __version__
from tf_crobust.config import ATTACK_VERSION
from tf_crobust.store import files
from tf_crobust.store.ownership import OwnedFolder

Arrays = dict[str, np.ndarray]
FOLDER = "progress"
FLUSH_SECONDS = 30.0
_FLUSH_BYTES = 64 << 20
# The proofs of a part lie in one file of each worker, and are read by turns.
_OPEN_FILES = 8


def clear(output_dir: files.PathLike) -> None:
    """Removes the pieces of every release."""
    for name in files.names_in(files.join(output_dir, FOLDER)):
        if files.gfile.isdir(files.join(output_dir, FOLDER, name)):
            OwnedFolder(output_dir).remove(f"{FOLDER}/{name}")


class Journal:
    """The workers' `.npz` files, whose arrays are named `KEY|NAME`. A damaged one is redone."""

    def __init__(self, output_dir: files.PathLike) -> None:
        self._owned = OwnedFolder(output_dir)
        # Another release may cut its work into other pieces, so it starts afresh.
        self._place = f"{FOLDER}/{__version__}.{ATTACK_VERSION}"
        self._read = functools.lru_cache(_OPEN_FILES)(self._read_pieces)
        self._file_of: dict[str, str] = {}
        self._pending: Arrays = {}
        self._pending_bytes, self._flushed_at = 0, time.monotonic()
        self.refresh()

    def refresh(self) -> None:
        """Learns of the pieces that have reached the disk."""
        paths = {f"{self._place}/{name}" for name in files.names_in(self._owned.path(self._place))}
        for name in filter(self._owned.owns, sorted(paths - set(self._file_of.values()))):
            self._file_of |= dict.fromkeys(self._read(name), name)

    def __len__(self) -> int:
        return len(self._file_of)

    def recall(self, key: str) -> Arrays | None:
        """The piece, if an earlier start finished it."""
        return dict(self._read(self._file_of[key])[key]) if key in self._file_of else None

    def keep(self, key: str, arrays: Arrays) -> None:
        """Notes a finished piece. It reaches the disk within half a minute of work."""
        # One update, so that an interrupt cannot leave half a piece.
        self._pending.update({f"{key}|{name}": array.copy() for name, array in arrays.items()})
        self._pending_bytes += sum(array.nbytes for array in arrays.values())
        overdue = time.monotonic() - self._flushed_at >= FLUSH_SECONDS
        if overdue or self._pending_bytes > _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Writes the pieces that are waiting."""
        if self._pending:
            self._owned.write_arrays(f"{self._place}/{uuid.uuid4().hex}.npz", self._pending)
        self._pending, self._pending_bytes, self._flushed_at = {}, 0, time.monotonic()

    def _read_pieces(self, name: str) -> dict[str, Arrays]:
        try:
            arrays = files.read_arrays(self._owned.path(name))
        except files.DamagedFileError:
            return {}
        pieces: dict[str, Arrays] = {}
        for full_name, array in arrays.items():
            key, _, part = full_name.rpartition("|")
            pieces.setdefault(key, {})[part] = array
        return pieces
