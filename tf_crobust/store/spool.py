"""Arrays that may be too large for memory move to a temporary file, and are read by blocks."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tf_crobust.errors import explaining_full_tmpdir

BLOCK_BYTES = 16 << 20
IN_MEMORY_BYTES = 32 << 20


class _Mapping(mmap.mmap):
    """Marks a mapping as ours, whose pages may be dropped from memory at any time."""


class ShapeError(ValueError):
    """Rows that are not of a spool's shape."""


class Spool:
    """Collects the rows of one array, which is then read-only if it went to disk."""

    def __init__(self, row_shape: tuple[int, ...], dtype: Any) -> None:
        self._empty = np.zeros((0, *row_shape), dtype)
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, prefix="crobust-")  # noqa: SIM115

    def append(self, rows: np.ndarray) -> None:
        """Adds rows of the spool's shape."""
        if rows.shape[1:] != self._empty.shape[1:]:
            raise ShapeError(f"{rows.shape[1:]} follows {self._empty.shape[1:]}")
        with explaining_full_tmpdir():
            self._file.write(np.ascontiguousarray(rows, self._empty.dtype).tobytes())

    def array(self) -> np.ndarray:
        """All the rows. It ends the spool."""
        with explaining_full_tmpdir(), self._file as file:
            size = file.tell()
            file.seek(0)
            content: Any = (
                _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
                if size > IN_MEMORY_BYTES
                else bytearray(file.read())
            )
        return np.frombuffer(content, self._empty.dtype).reshape(-1, *self._empty.shape[1:])


def rows_per_block(row_shape: tuple[int, ...]) -> int:
    """How many rows of float32 make a block."""
    return max(1, BLOCK_BYTES // (4 * max(1, math.prod(row_shape))))


def slices(array: np.ndarray) -> Iterator[slice]:
    """The blocks of an array, to be read with `read`."""
    size = rows_per_block(array.shape[1:])
    return (slice(start, start + size) for start in range(0, len(array), size))


def read(array: np.ndarray, rows: int | slice | np.ndarray) -> np.ndarray:
    """Some rows of an array. Those of a spooled one are copied, and do not stay in memory."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Mapping):
        return array[rows]
    copy = np.array(array[rows])
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims a process's pages by itself.
        owner.madvise(mmap.MADV_DONTNEED)
    return copy


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """As `read`, for so many rows that they may have to go to disk as well."""
    taken, size = Spool(array.shape[1:], array.dtype), rows_per_block(array.shape[1:])
    for start in range(0, len(rows), size):
        taken.append(read(array, rows[start : start + size]))
    return taken.array()


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array's rows, a block at a time."""
    return (read(array, rows) for rows in slices(array))
