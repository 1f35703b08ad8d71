"""What a proof stores beside its tree of cells, so that the checker needs no search."""

import enum
import io
from typing import NamedTuple

import numpy as np

# A stored slope runs in so many steps from a ReLU's leak to 1.
SLOPE_LEVELS = 255
# In a tree of splits, this stands for a branch that is split no further.
UNSPLIT = -1
# A small archive could otherwise fill all memory. The default budget gives far less than this.
_MOST_BYTES = 1 << 33
_NONE = np.zeros(0, np.int32)


class Method(enum.IntEnum):
    """The ways to bound a box of inputs."""

    INTERVALS = 0
    # Planes, and then a pass back whose lower lines are mostly flat, or lean the way of the range.
    FLAT_LINES = 1
    LEANING_LINES = 2
    # The same, as a `Certificate` says.
    REFINED = 3


class Certificate(NamedTuple):
    """How one box was refined and split. Units are those of the program with single kinks.

    Args:
        rows: the planes that a pass back replaces: twice the unit, plus 1 for its upper plane.
        tuned_rows: with `tuned_units` and `tuned_slopes`, each slope in those passes that is not
            the usual one. They are places in `rows`.
        rivals: the classes that the usual slopes do not beat. Each is the root of a tree of splits.
        units: the ReLUs' units that have slopes in those trees.
        splits: the trees, level by level: a place in `units`, or `UNSPLIT`. Of two children, the
            first has the unit's input at or above zero.
        slopes: for each branch that is not split, one for each of the `units`.
        multipliers: for each such branch, one for each split above it.
    """

    rows: np.ndarray = _NONE
    tuned_rows: np.ndarray = _NONE
    tuned_units: np.ndarray = _NONE
    tuned_slopes: np.ndarray = np.zeros(0, np.uint8)
    rivals: np.ndarray = _NONE
    units: np.ndarray = _NONE
    splits: np.ndarray = _NONE
    slopes: np.ndarray = np.zeros(0, np.uint8)
    multipliers: np.ndarray = np.zeros(0, np.float32)


class ProvedBoxes(NamedTuple):
    """Each box that a proof bounds. A window that is proved for a cell is proved for its halves.

    Args:
        cells: [B], the place of each one's cell among all the cells of the tree.
        offsets: [B, 2], its window.
        methods: [B], a `Method`.
        certificates: one for each box that is `REFINED`, in turn.
    """

    cells: np.ndarray
    offsets: np.ndarray
    methods: np.ndarray
    certificates: list[Certificate]

    def packed(self) -> np.ndarray:
        """The bytes of a compressed NumPy archive, as a proof may have millions of slopes."""
        arrays = {
            "cell_steps": np.diff(self.cells, prepend=0).astype(np.int32),
            "offsets": self.offsets.astype(np.int16),
            "methods": self.methods.astype(np.uint8),
        }
        if self.certificates:
            arrays["sizes"] = np.array([[part.size for part in each] for each in self.certificates])
            for name, empty in Certificate()._asdict().items():
                parts = [getattr(each, name).ravel() for each in self.certificates]
                arrays[name] = np.concatenate(parts).astype(empty.dtype)
        np.savez_compressed(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        return np.frombuffer(archive.getvalue(), np.uint8)

    @classmethod
    def unpacked(cls, packed: np.ndarray) -> "ProvedBoxes":
        """The inverse of `packed`."""
        arrays = np.load(io.BytesIO(packed.tobytes()))
        if sum(entry.file_size for entry in arrays.zip.filelist) > _MOST_BYTES:
            raise MemoryError
        columns = []
        if "sizes" in arrays:
            ends = arrays["sizes"].cumsum(axis=0)[:-1].T
            columns = [
                np.split(arrays[name].astype(empty.dtype, casting="equiv"), at)
                for (name, empty), at in zip(Certificate()._asdict().items(), ends, strict=True)
            ]
        certificates = [Certificate(*parts) for parts in zip(*columns, strict=True)]
        steps, offsets, methods = (
            arrays[name].astype(int, casting="safe")
            for name in ("cell_steps", "offsets", "methods")
        )
        return cls(steps.cumsum(), offsets, methods, certificates)
