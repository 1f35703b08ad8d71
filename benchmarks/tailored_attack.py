"""An attack made for the centring networks, beside the verdicts of an evaluation.

Each opens with a ramp that is nearly flat at both ends, which could hide its gradients. The
ramp rises everywhere, so it maps a pixel's allowed range onto a range. This attack searches there,
behind the ramp, by Adam, and moves the transform too. It shares no search with `standard`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

import tf_crobust as cr
from benchmarks.record import RESULTS, Record

END_OF_RAMP = 4
THREAT = cr.ThreatModel(0.3)
BATCH, STEPS, AIMED_STEPS = 128, 60, 20
PIXEL_RATE, TRANSFORM_RATE = 0.4, 0.08


def climber(network: Any) -> Callable[..., Any]:
    """A function from starts to the highest margin that each reached."""
    import keras
    import tensorflow as tf

    from tf_crobust import losses, warp

    ink = network.layers[END_OF_RAMP].output
    ramp, body = keras.Model(network.input, ink), keras.Model(ink, network.output)

    @tf.function(jit_compile=True)
    def ink_range(images: tf.Tensor, shares: tf.Tensor) -> list[tf.Tensor]:
        warped = warp.warp(images, shares * THREAT.space.high)
        return [ramp(tf.clip_by_value(warped + way * THREAT.epsilon, 0, 1)) for way in (-1, 1)]

    @tf.function
    def climb(images: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor, shares: tf.Tensor) -> Any:
        point = [tf.zeros_like(images), shares]
        means, squares = ([tf.zeros_like(part) for part in point] for _ in range(2))
        highest = tf.fill(tf.shape(labels), -np.inf)
        aim = tf.one_hot(targets, 10) - tf.one_hot(labels, 10)
        for step in tf.range(1.0, STEPS + 1):
            with tf.GradientTape() as tape:
                tape.watch(point)
                low, high = ink_range(images, point[1])
                logits = body(low + (high - low) * (point[0] + 1) / 2)
                margin = losses.margin(logits, labels)
                loss = tf.where(step <= AIMED_STEPS, tf.reduce_sum(aim * logits, 1), margin)
            highest = tf.maximum(highest, margin)
            slopes = tape.gradient(loss, point)
            means = [0.7 * m + 0.3 * g for m, g in zip(means, slopes, strict=True)]
            squares = [0.9 * s + 0.1 * g**2 for s, g in zip(squares, slopes, strict=True)]
            pace = 1 + tf.cos(np.pi * step / STEPS)
            point = [
                tf.clip_by_value(part + pace * rate * mean / (tf.sqrt(square) + 1e-12), -1, 1)
                for part, rate, mean, square in zip(
                    point, (PIXEL_RATE, TRANSFORM_RATE), means, squares, strict=True
                )
            ]
        return highest

    return climb


def attack(network: Any, images: np.ndarray, labels: np.ndarray, starts: int) -> np.ndarray:
    """The start at which each image broke, or -1."""
    climb, random = climber(network), np.random.default_rng(0)
    broken_at = np.full(len(labels), -1)
    for start in range(starts):
        standing = np.flatnonzero(broken_at < 0)
        for first in range(0, len(standing), BATCH):
            rows = np.resize(standing[first : first + BATCH], BATCH)
            shares = random.uniform(-2, 2, (BATCH, 3)).clip(-1, 1).astype(np.float32)
            targets = (labels[rows] + 1 + start % 9) % 10
            margins = climb(images[rows], labels[rows], targets, shares).numpy()
            broken_at[rows[margins >= 0]] = start
    return broken_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a .keras file")
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--verdicts", required=True, help="the verdicts.npz of its evaluation")
    parser.add_argument("--starts", type=int, default=9)
    parser.add_argument("--output", default=RESULTS / "tailored_attack.json")
    args = parser.parse_args()
    from tf_crobust.models.keras import keras_files

    data, standing = np.load(args.mnist), np.load(args.verdicts)["robust_composition"]
    images = data["x_test"][: len(standing), :, :, None] / np.float32(255)
    labels = data["y_test"][: len(standing)].astype(np.int32)
    network = keras_files.load_network(args.model)

    def measure() -> dict[str, Any]:
        broken = attack(network, images, labels, args.starts) >= 0
        return {
            "examples": len(standing),
            "starts": args.starts,
            "alone": float(np.mean(~broken)),
            "with_standard": float(np.mean(standing & ~broken)),
            "broken_only_here": " ".join(map(str, np.flatnonzero(standing & broken))),
        }

    Record(args.output).measure("tailored", measure)


if __name__ == "__main__":
    main()
