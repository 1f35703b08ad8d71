"""Proofs of published and ordinary networks: how many, how fast, and how near to the attack.

Hold it to one core, as by `taskset -c 0`, so that its seconds are core-seconds.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import commands, deep_cnn
from benchmarks.record import RESULTS, Record

_CIFAR_NETWORKS = ("resnet_2b", "cnn_a_adv", "cgt_rotation")
_TURN = ["--max_rotation=10", "--max_translation=0"]
_FOUR_PARAMETERS = ["--max_rotation=5", "--max_translation=1", "--max_brightness=0.05"]
_NO_NOISE = ["--threats=rt", "--epsilon=0"]


def jobs(published: Path, cifar10: Path, mnist: Path) -> dict[str, list[str]]:
    """The flags of each job."""
    found, colour = {}, f"--dataset={cifar10}"
    for name in _CIFAR_NETWORKS:
        model = [f"--model={published}/cifar10_{name}.onnx", colour]
        found[f"rotation_{name}"] = [*model, *_NO_NOISE, *_TURN]
        found[f"four_parameters_{name}"] = [*model, *_NO_NOISE, *_FOUR_PARAMETERS]
    found["four_parameters_long"] = [*found["four_parameters_cnn_a_adv"], "--cells=1000000"]
    found["composition"] = [f"--model={published}/cifar10_cnn_a_adv.onnx", colour, *_TURN]
    found["composition"] += ["--threats=composition", "--epsilon=1/255"]
    found["deep"] = [f"--model={deep_cnn.PATH}", colour, *_NO_NOISE, *_TURN, "--max_rotation=5"]
    found["deep"] += ["--cells=400000"]
    for name, epsilon in (("mnist", "0.3"), ("cifar10", "2/255")):
        given = (
            f"--model={published}/{name}_cnn_a_adv.onnx",
            f"--dataset={published}/{name}_200.npz",
        )
        found[f"noise_{name}"] = [*given, "--threats=linf", f"--epsilon={epsilon}"]
    found["certified_small_noise"] = ["--model=mnist_certified_small_noise", f"--dataset={mnist}"]
    found["certified"] = ["--model=mnist_certified", f"--dataset={mnist}", "--cells=100000"]
    return found


def measured(checkout: Path, flags: list[str], folder: Path, checks: bool) -> dict[str, Any]:
    """With `checks`, `standard` attacks the proved images too, and `verify` must accept all."""

    def run(verb: str, *given: str) -> float:
        began = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", f"pipelines.{verb}", *given], cwd=checkout, check=True
        )
        return round(time.monotonic() - began, 1)

    if not (path := folder / "results.json").exists():
        attack = "--attack_proved" if checks else "--attacks=none"
        run("evaluate", *flags, "--certify", attack, f"--output_dir={folder}")
    found = json.loads(path.read_text(encoding="utf-8"))
    kept = ("num_examples", "accuracy", "robust_accuracy", "certified_accuracy", "proving")
    figures = {name: found[name] for name in kept}
    return figures | (
        {"verify_seconds": run("verify", f"--results_dir={folder}")} if checks else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="JOB:IMAGES")
    for name in ("published", "cifar10", "mnist", "runs"):
        parser.add_argument(f"--{name}", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--output", type=Path, default=RESULTS / "proofs.json")
    commands.add_baseline(parser)
    args = parser.parse_args()
    record, flags = Record(args.output), jobs(args.published, args.cifar10, args.mnist)
    label, checkout = next(iter(commands.checkouts(args).items()))
    for name, count in (job.split(":") for job in args.jobs):
        given = [*flags[name], f"--num_examples={count}"], args.runs / label / name
        record.measure(
            f"{label}: {name}", functools.partial(measured, checkout, *given, not args.baseline)
        )


if __name__ == "__main__":
    main()
