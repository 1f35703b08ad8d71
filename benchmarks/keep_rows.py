"""Copy the small files of a study's finished rows, with each path cut to its last name.

`crobust report` draws the tables from the copy, and `crobust study` goes on from it. A row with
proofs keeps them and its witnesses too, so that `crobust verify` takes the copy.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from tf_crobust.store import files

ARRAYS = ("verdicts.npz", "stability.npz")
FOR_VERIFY = ("proofs.npz", "details.npz", "exhibits.npz", "witnesses/*.npz")


def without_folders(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value
        for name, value in entries.items()
    }


def copy_record(source: Path, target: Path) -> None:
    record = json.loads(source.read_text(encoding="utf-8"), object_hook=without_folders)
    record.pop("command", None)
    files.write_json(target, record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a study, or any folder of evaluated runs")
    parser.add_argument("copy", type=Path, help="such as benchmarks/results/mnist")
    parser.add_argument("--models", type=Path, help="a folder for the models of seed 0")
    args = parser.parse_args()
    for row in sorted(path.parent for path in args.study.glob("*/results.json")):
        kept = args.copy / row.name
        for record in (row / "results.json", *row.glob("config.json")):
            copy_record(record, kept / record.name)
        patterns = ARRAYS + FOR_VERIFY if (row / "proofs.npz").exists() else ARRAYS
        for path in [path for pattern in patterns for path in row.glob(pattern)]:
            arrays: dict[str, Any] = files.read_arrays(path)
            with files.staged(kept / path.relative_to(row)) as draft:
                np.savez_compressed(draft, **arrays)
        if args.models and row.name.endswith("-seed0"):
            files.write_bytes(args.models / f"{row.name}.keras", (row / "model.keras").read_bytes())
    for record in args.study.glob("study.json"):
        copy_record(record, args.copy / record.name)


if __name__ == "__main__":
    main()
