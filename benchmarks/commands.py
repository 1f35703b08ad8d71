"""Time `crobust evaluate` as a user runs it, from this checkout and from another one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np


def add_baseline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", type=Path, help="another checkout, to run by turns with this")


def checkouts(args: argparse.Namespace) -> dict[str, Path]:
    this = {"this": Path(__file__).parents[1]}
    return {"baseline": args.baseline, **this} if args.baseline else this


def evaluate(checkout: Path, flags: list[str]) -> dict[str, Any]:
    """One command on all cores. Paths must be absolute."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipelines.evaluate", *flags, f"--output_dir={folder}"]
        began = time.monotonic()
        process = subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss
        seconds = time.monotonic() - began
        found = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
        with np.load(Path(folder, "verdicts.npz")) as verdicts:
            names = [name for name in verdicts if name.startswith("robust_")]
            standing = {name: np.packbits(verdicts[name]).tobytes().hex() for name in names}
    kept = (
        "num_examples",
        "seconds",
        "passes",
        "robust_accuracy",
        "certified_accuracy",
        "search_precision",
    )
    return {
        "command_seconds": round(seconds, 1),
        "peak_mb": peak >> 10,
        "standing": standing,
        **{name: found[name] for name in kept},
    }
