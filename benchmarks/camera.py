"""Each family of a camera, and each fill, against a dense scan; the preset against random draws.

The scans are by SciPy and Pillow, on a PyTorch copy of a published CIFAR-10 network.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import torch

import tf_crobust as cr
from benchmarks import torch_copies
from benchmarks.record import RESULTS, Record
from tf_crobust.evidence.reference import reference_warp

ALONE = functools.partial(cr.ThreatModel, 0, 0, 0)
# Each threat, and the points of its scan along each axis.
SCANS = {
    "blur": (ALONE(max_blur=1.5), [1, 1, 1, 76]),
    "white_balance": (ALONE(max_white_balance=0.2), [1, 1, 1, 15, 15]),
    "saturation": (ALONE(max_saturation=0.8), [1, 1, 1, 81]),
    "hue": (ALONE(max_hue=40), [1, 1, 1, 81]),
    "gamma": (ALONE(max_gamma=0.7), [1, 1, 1, 71]),
    "jpeg": (ALONE(min_jpeg_quality=20), [1, 1, 1, 82]),
    "cover": (ALONE(max_cover=0.25), [1, 1, 1, 4, 25, 25]),
    "reflect": (cr.ThreatModel(0, 10, 2, "reflect"), [15, 9, 9]),
    "edge": (cr.ThreatModel(0, 10, 2, "edge"), [15, 9, 9]),
}
DRAWS, AT_ONCE = 20_000, 100
Changes = Callable[[np.ndarray], Iterable[np.ndarray]]


def scanned(threat: cr.ThreatModel, counts: list[int]) -> Changes:
    rows = np.random.default_rng(0).permutation(threat.space.lattice(counts))
    batches = np.split(rows, range(10, len(rows), AT_ONCE))
    return lambda image: (
        np.array([reference_warp(image, row, threat) for row in batch]) for batch in batches
    )


def drawn(threat: cr.ThreatModel) -> Changes:
    seeds = itertools.count()

    @tf.function
    def batch(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        rows = cr.warp.sample_transforms(threat, seed, 1, AT_ONCE)
        return cr.warp.warp_many(image[None], rows, threat.fill, threat.families)[0]

    def changes(image: np.ndarray) -> Iterator[np.ndarray]:
        for _ in range(DRAWS // AT_ONCE):
            yield batch(image, tf.constant([0, next(seeds)])).numpy()

    return changes


def compared(
    path: str, images: np.ndarray, labels: np.ndarray, threat: cr.ThreatModel, changes: Changes
) -> dict[str, Any]:
    found, module = (
        cr.evaluate(path, images, labels, threat, threats=["rt"]),
        torch_copies.of_onnx(path),
    )

    def stands(image: np.ndarray, label: int) -> bool:
        batches = map(torch.tensor, itertools.chain([image[None]], changes(image)))
        return all(
            (module(b.float().permute(0, 3, 1, 2)).argmax(1) == label).all() for b in batches
        )

    ours = found.verdicts["robust_rt"]
    theirs = np.array([*map(stands, (images / 255).astype(np.float32), labels.tolist())])
    return {
        "threat": str(threat),
        "examples": len(labels),
        "clean": found.accuracy["clean"],
        "standard": ours.mean(),
        "baseline": theirs.mean(),
        "standard_alone_breaks": int((theirs > ours).sum()),
        "baseline_alone_breaks": int((ours > theirs).sum()),
        "passes": found.passes,
        "verified": bool(cr.verify(found, path, images, labels)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", required=True, help="an ONNX file")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10 as an .npz")
    parser.add_argument("--scanned", type=int, default=200, help="images for each scan")
    parser.add_argument("--drawn", type=int, default=100, help="images for the random draws")
    parser.add_argument("--output", default=RESULTS / "camera.json")
    args = parser.parse_args()
    data, record = np.load(args.cifar10), Record(args.output)
    images, labels = data["x_test"], data["y_test"].ravel()
    preset = cr.ThreatModel.preset("camera", images.shape[1:])
    cases = {name: (args.scanned, scan[0], scanned(*scan)) for name, scan in SCANS.items()}
    for name, (count, *case) in (cases | {"preset": (args.drawn, preset, drawn(preset))}).items():
        examples = images[:count], labels[:count]
        record.measure(name, functools.partial(compared, args.network, *examples, *case))


if __name__ == "__main__":
    main()
