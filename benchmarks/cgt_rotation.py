"""Prove and attack CGT's network for rotation, at ±30°, on all of MNIST's test images."""

import argparse
import functools
from typing import Any

import keras
import numpy as np
from keras import layers

import tf_crobust as cr
from benchmarks.record import RESULTS, Record


def cgt_network(weights: str) -> keras.Model:
    """The MNIST network of Yang et al. (2023), from its weights in the order of `set_weights`."""
    convolutions = [layers.Conv2D(size, 4, 2, "same", activation="relu") for size in (32, 64)]
    scaling = layers.Rescaling(1 / 0.3081, -0.1307 / 0.3081)
    head = [layers.Flatten(), layers.Dense(200, "relu"), layers.Dense(10)]
    network = keras.Sequential([keras.Input((28, 28, 1)), scaling, *convolutions, *head])
    network.set_weights(list(np.load(weights).values()))
    return network


def measured(weights: str, mnist: str, folder: str) -> dict[str, Any]:
    examples = cr.data.open_source(cr.DataConfig(mnist), "test").first("test", None)
    options = {"threats": ["rt"], "certify": True, "output_dir": folder}
    found = cr.evaluate(cgt_network(weights), *examples, cr.ThreatModel(0, 30, 0), **options)
    return {
        "examples": found.num_examples,
        "clean": found.accuracy["clean"],
        "proved": found.certified["rt"],
        "under_attack": found.searched["rt"],
        "attack_version": found.attack_version,
        "unknown": (found.proving or {})["unknown"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--work_dir", default="runs/cgt_rotation")
    parser.add_argument("--output", default=RESULTS / "cgt_rotation.json")
    args = parser.parse_args()
    job = functools.partial(measured, args.weights, args.mnist, args.work_dir)
    Record(args.output).measure("rotation", job)


if __name__ == "__main__":
    main()
