"""Time and peak memory of one `crobust evaluate` command on 1,000 and on 10,000 examples."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS, Record


def evaluate(flags: list[str], count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipelines.evaluate", *flags]
        process = subprocess.Popen([*command, f"--num_examples={count}", f"--output_dir={folder}"])
        usage = os.wait4(process.pid, 0)[2]
        found = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
        witnesses = sum(path.stat().st_size for path in Path(folder, "witnesses").iterdir())
    return {
        "seconds": found["seconds"],
        "peak_mb": usage.ru_maxrss >> 10,
        "witnesses_mb": witnesses >> 20,
        "passes": found["passes"],
        "robust_accuracy": found["robust_accuracy"],
        "search_precision": found["search_precision"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("--output", default=RESULTS / "scaling.json")
    args, flags = parser.parse_known_args()
    record = Record(args.output)
    for count in (1000, 10_000):
        record.measure(str(count), functools.partial(evaluate, flags, count))


if __name__ == "__main__":
    main()
