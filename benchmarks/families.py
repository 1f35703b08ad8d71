"""Zoom, shear and exposure: proofs of CGT's network, and training and attacks on CIFAR-10."""

import argparse
import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_crobust as cr
from benchmarks.cgt_rotation import cgt_network
from benchmarks.record import RESULTS, Record

CGT_THREAT = cr.ThreatModel(0, 5, 0, max_zoom=0.05, max_contrast=0.05, max_brightness=0.01)
RT_THREAT = cr.ThreatModel(2 / 255, 10, 2)
CAMERA = dataclasses.replace(
    RT_THREAT, max_zoom=0.2, max_shear=0.05, max_contrast=0.3, max_brightness=0.15
)
NARROW = cr.ThreatModel(
    2 / 255, 3, 0.5, max_zoom=0.05, max_shear=0.02, max_contrast=0.1, max_brightness=0.05
)
TWINS = {"trained_on_rt": RT_THREAT, "trained_on_all_seven": CAMERA}
AGAINST_RANDOM = {
    "wide_2000": (CAMERA, 2000),
    "wide_500": (CAMERA, 500),
    "narrow_500": (NARROW, 500),
}
EXAMPLES, RANDOM_TRANSFORMS, AT_ONCE, PGD_STEPS = 500, 5000, 250, 40


def cgt(weights: str, mnist: str, folder: Path) -> dict[str, Any]:
    network = cgt_network(weights)
    examples = cr.data.open_source(cr.DataConfig(mnist), "test").first("test", EXAMPLES)
    options = {"threats": ["rt"], "certify": True, "attack_proved": True, "output_dir": folder}
    found, began = cr.evaluate(network, *examples, CGT_THREAT, **options), time.monotonic()
    checked = cr.verify(folder, network, *examples)
    return figures(found) | {
        "proved": found.certified["rt"],
        "proving": found.proving,
        "verified": {"holds": bool(checked), "seconds": round(time.monotonic() - began, 1)},
    }


def figures(found: cr.Results) -> dict[str, Any]:
    version = {"attack_version": found.attack_version, "seconds": found.seconds}
    return {"clean": found.accuracy["clean"], **found.searched, **version}


def twin(threat: cr.ThreatModel, cifar10: str, run: Path) -> dict[str, Any]:
    settings = {"network": "strided_cnn", "epochs": 8, "pgd_steps": 1}
    cr.train(cr.TrainConfig(cr.DataConfig(cifar10), threat, "joint", **settings), run)
    options = {"config": cr.AttackConfig(threats=["rt", "composition"]), "num_examples": EXAMPLES}
    budgets = CAMERA.record()
    return figures(cr.evaluate_dataset(run, budgets=budgets, output_dir=run / "results", **options))


def random_search(
    network: keras.Model, threat: cr.ThreatModel, images: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Which images withstand random transforms, and then PGD around the worst. Breaks end early."""

    @tf.function(jit_compile=True)
    def warped(image: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return cr.warp.warp_many(image[None], rows[None], 0.0, threat.families)[0]

    @tf.function(reduce_retracing=True)
    def margins(points: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return cr.losses.margin(network(points), labels)

    @tf.function
    def stepped(points: tf.Tensor, centres: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        step = threat.epsilon / 8 * tf.sign(tf.gradients(margins(points, labels), points)[0])
        return threat.noise.project(points + step, centres, threat.epsilon)

    rng, worst, highest = np.random.default_rng(0), images.copy(), margins(images, labels).numpy()
    for example, image in enumerate(images):
        for _ in range(RANDOM_TRANSFORMS // AT_ONCE):
            if highest[example] < 0:
                rows = threat.space.at(rng.uniform(-1, 1, (AT_ONCE, 7))).astype(np.float32)
                tries = warped(image, rows)
                seen = margins(tries, np.full(AT_ONCE, labels[example])).numpy()
                if seen.max() > highest[example]:
                    highest[example], worst[example] = seen.max(), tries[seen.argmax()]
    rows = np.flatnonzero(highest < 0)
    points = centres = tf.constant(worst[rows])
    for _ in range(PGD_STEPS):
        points = stepped(points, centres, labels[rows])
        highest[rows] = np.maximum(highest[rows], margins(points, labels[rows]))
    return highest < 0


def against_random(threat: cr.ThreatModel, count: int, cifar10: str, run: Path) -> dict[str, Any]:
    images, labels = cr.data.open_source(cr.DataConfig(cifar10), "test").first("test", count)
    network = keras.models.load_model(run / "model.keras")
    found, began = (
        cr.evaluate(network, images, labels, threat, threats=["composition"]),
        time.monotonic(),
    )
    theirs = random_search(network, threat, (images / 255).astype("f"), labels.astype(np.int32))
    ours = found.verdicts["robust_composition"]
    return {
        "standard": figures(found) | {"breaks_alone": int((theirs > ours).sum())},
        "random": {
            "composition": theirs.mean(),
            "seconds": round(time.monotonic() - began, 1),
            "breaks_alone": int((ours > theirs).sum()),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True, help="CGT's network for zoom and exposure")
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--cifar10", required=True)
    parser.add_argument("--work_dir", default="runs/families", type=Path)
    parser.add_argument("--output", default=RESULTS / "families.json")
    args = parser.parse_args()
    record, folder = Record(args.output), args.work_dir
    for name, threat in TWINS.items():
        record.measure(name, functools.partial(twin, threat, args.cifar10, folder / name))
    record.measure("cgt", functools.partial(cgt, args.weights, args.mnist, folder / "cgt"))
    run = folder / "trained_on_all_seven"
    for name, case in AGAINST_RANDOM.items():
        record.measure(name, functools.partial(against_random, *case, args.cifar10, run))


if __name__ == "__main__":
    main()
