"""Train the joint defence without each of its ideas in turn, and attack it on validation images."""

import argparse
import functools
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

import tf_crobust as cr
from benchmarks.record import RESULTS, Record
from tf_crobust import defenses
from tf_crobust.defenses.search import Search


class RandomStart(defenses.Joint):
    def start(self, search: Search, centres: tf.Tensor) -> tf.Tensor:
        seed = tf.random.experimental.stateless_fold_in(search.seed, 1)
        noise = tf.random.stateless_uniform(tf.shape(centres), seed, -1.0, 1.0)
        return search.norm.project(centres + search.epsilon * noise, centres, search.epsilon)


class EvenSteps(defenses.Joint):
    def step_scales(self, search: Search, count: tf.Tensor | int) -> tf.Tensor:
        return tf.ones([search.pgd_steps, count])


class UniformWarps(defenses.Joint):
    rt_spread = 1.0


class OneWarp(defenses.Joint):
    usual_rt_draws = 1


VARIANTS = {
    "joint": defenses.Joint,
    "random_start": RandomStart,
    "even_steps": EvenSteps,
    "uniform_warps": UniformWarps,
    "one_warp": OneWarp,
}


def measure(kind: type[defenses.Joint], mnist: str, folder: Path) -> dict[str, Any]:
    network = "half_width_cnn"
    threat = cr.ThreatModel(0.3)
    config = cr.TrainConfig(cr.DataConfig(mnist), threat, "joint", network=network, epochs=2)
    with mock.patch.dict(defenses.BY_NAME, joint=kind):
        cr.train(config, folder)
    attacks = cr.AttackConfig(threats=("composition",))
    found = cr.evaluate_dataset(folder, config=attacks, split="validation", num_examples=400)
    return {
        "clean": found.accuracy["clean"],
        "composition": found.robust_accuracy["composition"],
        "warnings": found.warnings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--output", default=RESULTS / "joint_ablation.json")
    args = parser.parse_args()
    record = Record(args.output)
    for name, kind in VARIANTS.items():
        record.measure(name, functools.partial(measure, kind, args.mnist, args.runs / name))


if __name__ == "__main__":
    main()
