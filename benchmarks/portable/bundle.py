"""A folder of StableHLO programs with their inputs and TensorFlow's outputs. It needs NumPy alone.

A large array is stored as the seed of a random one, and a large output as a sample of its values.
"""

import gzip
import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
_MOST_STORED, _SAMPLED = 1 << 12, 512


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    os.replace(draft, path)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    np.savez_compressed(content := io.BytesIO(), **arrays)
    write(path, content.getvalue())


def write_json(path: Path, record: dict[str, Any]) -> None:
    write(path, json.dumps({"format": FORMAT, **record}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    if record["format"] != FORMAT:
        raise SystemExit(f"{path} is of another format: export it again.")
    return record


def write_program(folder: Path, name: str, text: str) -> None:
    write(folder / f"{name}.mlir.gz", gzip.compress(text.encode()))


def read_program(folder: Path, name: str) -> str:
    return gzip.decompress((folder / f"{name}.mlir.gz").read_bytes()).decode()


def packed(array: np.ndarray) -> np.ndarray:
    """The array, or else the shape and the deviation from which `unpacked` makes one like it."""
    if array.size <= _MOST_STORED or array.dtype != np.float32:
        return array
    return np.array(json.dumps([array.shape, float(array.std())]))


def unpacked(stored: np.ndarray, place: int) -> np.ndarray:
    if stored.dtype.kind != "U":
        return stored
    shape, deviation = json.loads(str(stored))
    # RandomState's stream is the same in every release of NumPy.
    return np.random.RandomState(place).normal(0, deviation, shape).astype(np.float32)


def sampled(array: np.ndarray) -> np.ndarray:
    values = np.ravel(array)
    return values[:: 1 + values.size // _SAMPLED].astype(np.float64)
