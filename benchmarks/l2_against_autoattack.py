"""Train a small model against noise in the l2 norm, and attack it with ours and with AutoAttack."""

import argparse
from typing import Any

import numpy as np
import torch
from torch import nn

import tf_crobust as cr
from benchmarks.against_autoattack import autoattack, standard
from benchmarks.record import RESULTS, Record

THREAT, COUNT = cr.ThreatModel(1.5, norm="l2"), 200


def network(input_shape: tuple[int, ...], num_classes: int) -> Any:
    import keras

    convolutions = [keras.layers.Conv2D(width, 4, 2, activation="relu") for width in (16, 32)]
    dense = [
        keras.layers.Flatten(),
        keras.layers.Dense(100, "relu"),
        keras.layers.Dense(num_classes),
    ]
    return keras.Sequential([keras.Input(input_shape), *convolutions, *dense])


def as_module(trained: Any) -> nn.Module:
    layers = [nn.Conv2d(1, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(800, 100), nn.ReLU(), nn.Linear(100, 10))
    weights = trained.get_weights()
    weights[4] = weights[4].reshape(25, 32, 100).swapaxes(0, 1).reshape(800, 100)
    for parameter, array in zip(module.parameters(), weights, strict=True):
        parameter.data = torch.tensor(
            (array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T).copy()
        )
    return module.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--work_dir", default="runs/l2", help="where the model trains")
    parser.add_argument("--output", default=RESULTS / "l2_against_autoattack.json")
    args = parser.parse_args()
    factory = "benchmarks.l2_against_autoattack:network"
    config = cr.TrainConfig(cr.DataConfig(args.mnist), THREAT, "linf", network=factory, epochs=1)
    module, data = as_module(cr.train(config, args.work_dir)), np.load(args.mnist)
    inputs = module, THREAT, data["x_test"][:COUNT], data["y_test"][:COUNT]
    record = Record(args.output)
    record.measure("standard", lambda: standard(*inputs))
    record.measure("autoattack", lambda: autoattack(*inputs))


if __name__ == "__main__":
    main()
