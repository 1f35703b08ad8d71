"""The composition verdict of `standard`, beside that of an earlier release, on the same images."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS, Record


def evaluate(checkout: Path, flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipelines.evaluate", *flags, f"--output_dir={folder}"]
        subprocess.run(command, cwd=checkout, check=True)
        found = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
    kept = {name: found[name] for name in ("num_examples", "seconds", "passes", "stages")}
    return {"accuracy": found["robust_accuracy"]["composition"], **kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout of release 0.1.0")
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--output", default=RESULTS / "composition_verdict.json")
    args = parser.parse_args()
    model = args.earlier.resolve() / "benchmarks" / "models" / "mnist_composition.keras"
    flags = [f"--model={model}", f"--dataset={args.mnist.resolve()}", "--epsilon=0.3"]
    flags += ["--threats=composition", "--num_examples=1000"]
    record = Record(args.output)
    record.measure("now", lambda: evaluate(Path(__file__).parents[1], flags))
    record.measure("earlier", lambda: evaluate(args.earlier, flags))


if __name__ == "__main__":
    main()
