"""Time `crobust evaluate` as a user runs it, from this checkout and from another one."""

import argparse
import json
import os
import socket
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


def evaluate(checkout: Path, flags: list[str], workers: int = 0) -> dict[str, Any]:
    """One command on all cores, or so many workers on one core each. Paths must be absolute."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipelines.evaluate", *flags, f"--output_dir={folder}"]
        cluster, began = {"worker": [_free_address() for _ in range(workers)]}, time.monotonic()
        processes = []
        for index in range(max(1, workers)):
            task = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            env = os.environ | ({"TF_CONFIG": json.dumps(task)} if workers > 1 else {})
            pinned = ["taskset", "-c", str(index)] if workers else []
            processes.append(
                subprocess.Popen(pinned + command, cwd=checkout, env=env, stdout=subprocess.DEVNULL)
            )
        peak = max(os.wait4(process.pid, 0)[2].ru_maxrss for process in processes)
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


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
