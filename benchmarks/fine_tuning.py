"""What the default fine-tuning does for two undefended CIFAR-10 networks of different kinds."""

import argparse
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import tf_crobust as cr
from benchmarks.record import RESULTS, Record
from tf_crobust.runtime import compat
from tf_crobust.workflows.before_and_after import FOLDER, before_and_after

THREAT = cr.ThreatModel(2 / 255, 10, 2)
SCALES: dict[str, dict[str, Any]] = {
    "plain": {},
    "residual": {"input_mean": (0.4914, 0.4822, 0.4465), "input_std": (0.247, 0.243, 0.261)},
}


def plain() -> keras.Model:
    """It takes 0 to 255, has augmentation, max pooling and dropout, and ends in a softmax."""
    body = [layers.RandomFlip("horizontal"), layers.Rescaling(1 / 255, -0.5)]
    for filters in (32, 64, 128):
        body += [
            layers.Conv2D(filters, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
        ]
    head = [
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(128, "relu"),
        layers.Dense(10, "softmax"),
    ]
    return keras.Sequential([keras.Input((32, 32, 3)), *body, *head])


def residual() -> keras.Model:
    """It takes normalised pixels, has batch norm, and gives logits."""

    def convolved(values: Any, filters: int, stride: int = 1) -> Any:
        values = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(values)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(values))

    pixels = keras.Input((32, 32, 3))
    values = convolved(pixels, 32, 2)
    for filters in (64, 128):
        values = convolved(values, filters, 2)
        values = layers.Add()([values, convolved(values, filters)])
    return keras.Model(pixels, layers.Dense(10)(layers.GlobalAveragePooling2D()(values)))


def undefended(name: str, cifar10: str, path: Path) -> None:
    """Plain Keras training, on the images that fine-tuning does not hold out."""
    keras.utils.set_random_seed(0)
    images, labels = cr.data.open_source(cr.DataConfig(cifar10)).read("train", 0, 48_000)
    pixels, network, epochs = np.float32(images), {"plain": plain, "residual": residual}[name](), 5
    if scale := SCALES[name]:
        pixels = (pixels / 255 - np.float32(scale["input_mean"])) / np.float32(scale["input_std"])
    rate = keras.optimizers.schedules.CosineDecay(2e-3 if name == "plain" else 5e-3, epochs * 750)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=name == "residual")
    compat.with_precision(network, "bfloat16").compile(keras.optimizers.Adam(rate), loss)
    network.fit(pixels, labels, 64, epochs, verbose=2)
    compat.with_precision(network, "float32").save(path)


def measured(name: str, cifar10: str, folder: Path, examples: int) -> dict[str, Any]:
    if not (original := folder / f"{name}.keras").exists():
        undefended(name, cifar10, original)
    config = cr.TrainConfig(cr.DataConfig(cifar10), THREAT, init_from=str(original), **SCALES[name])
    cr.train(config, folder / name)
    print(before_and_after(config, folder / name, examples))
    found = {side: cr.Results.load(folder / name / FOLDER / side) for side in ("before", "after")}
    return {
        **{side: results.figures for side, results in found.items()},
        "examples": examples,
        "attack_version": found["after"].attack_version,
        "training_seconds": (found["after"].training or {})["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", required=True)
    parser.add_argument("--networks", nargs="+", default=list(SCALES))
    parser.add_argument("--num_examples", type=int, default=200)
    parser.add_argument("--work_dir", type=Path, default="runs/fine_tuning")
    parser.add_argument("--output", default=RESULTS / "fine_tuning.json")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for name in args.networks:
        job = functools.partial(measured, name, args.cifar10, args.work_dir, args.num_examples)
        Record(args.output).measure(name, job)


if __name__ == "__main__":
    main()
