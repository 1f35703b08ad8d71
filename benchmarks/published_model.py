"""The l-infinity attacks on the TRADES authors' MNIST model, on all 10,000 test images."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np

import tf_crobust as cr
from benchmarks.record import RESULTS, Record

THREAT = cr.ThreatModel(0.3)


def load_published(weights: str) -> Any:
    network = cr.networks.small_cnn((28, 28, 1), 10)
    network.set_weights(list(np.load(weights).values()))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True, help="the published weights, as an .npz")
    parser.add_argument("--mnist", required=True, help="MNIST in its original order, as an .npz")
    parser.add_argument("--output", default=RESULTS / "published_model.json")
    parser.add_argument("--work_dir", default="runs/published", help="where evaluations resume")
    args = parser.parse_args()
    data, model = np.load(args.mnist), load_published(args.weights)

    def attack(name: str) -> dict[str, Any]:
        folder = Path(args.work_dir, name)
        found = cr.evaluate(
            model,
            data["x_test"],
            data["y_test"],
            THREAT,
            [name],
            threats=["linf"],
            output_dir=folder,
        )
        held = cr.verify(folder, model, data["x_test"], data["y_test"])
        return {
            "accuracy": found.accuracy | {name: found.robust_accuracy["linf"]},
            "attack_version": found.attack_version,
            "passes": found.passes,
            "schedule": found.stages[-1].get("schedule"),
            "witnesses_hold": bool(held),
        }

    record = Record(args.output)
    for name in ("standard", "pgd", "aaa"):
        record.measure(name, functools.partial(attack, name))


if __name__ == "__main__":
    main()
