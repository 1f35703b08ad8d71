"""A TRADES l-infinity step through `fit`, interleaved with PyTorch's and ART's, and its parts."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tf_crobust as cr
from benchmarks.record import RESULTS, Record

BATCH, ROUNDS = 128, 7
# SmallCNN's multiply-adds, twice over. A step has 13 forward passes, 10 back to the input, and
# two back to the weights, which cost double.
FORWARD_FLOP = 2 * (26**2 * 288 + 24**2 * 9216 + 10**2 * 18432 + 8**2 * 36864 + 246_800)
STEP_FLOP = BATCH * FORWARD_FLOP * (13 + 10 + 2 * 2)


def median_ms(jobs: dict[str, Callable[[], Any]], per_call: int = 1) -> dict[str, float]:
    """Takes turns among the jobs, after a round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + ROUNDS):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start) / per_call)
    return {name: round(statistics.median(values[1:]), 1) for name, values in times.items()}


def our_model(precision: str) -> Any:
    from tf_crobust.runtime.compat import with_precision

    network = with_precision(cr.networks.small_cnn((28, 28, 1), 10), precision)
    model = cr.TradesLinf(network, cr.ThreatModel(0.3), beta=6.0, pgd_steps=10)
    model.compile("adam")
    return model


def compare(images: np.ndarray, labels: np.ndarray, precision: str) -> dict[str, float]:
    from benchmarks import torch_trades

    def ours(precision: str) -> Callable[[], Any]:
        model = our_model(precision)
        return lambda: model.fit(images, labels, batch_size=BATCH, verbose=0)

    def peer(train: torch_trades.Trainer) -> Callable[[], Any]:
        return lambda: train(images, labels, BATCH)

    jobs = {
        "pytorch_reference": peer(torch_trades.own_trainer(tuned=False)),
        "art": peer(torch_trades.art_trainer()),
        "pytorch_tuned": peer(torch_trades.own_trainer(True, precision == "bfloat16")),
        "ours_float32": ours("float32"),
        "ours": ours(precision),
    }
    return median_ms(jobs, len(labels) // BATCH)


def parts(images: np.ndarray, labels: np.ndarray, precision: str) -> dict[str, float]:
    import tensorflow as tf

    from tf_crobust.defenses.search import Batch

    model = our_model(precision)
    model.fit(images, labels, batch_size=BATCH, verbose=0)
    batch = Batch(tf.constant(images[:BATCH]), tf.constant(labels[:BATCH]))
    forward, search, update = map(tf.function, (model.network, model.adversarial, model.update))
    square = tf.cast(tf.random.normal([2048, 2048]), precision)
    times = median_ms(
        {
            "one_forward": lambda: forward(batch.images),
            "search": lambda: search(batch, 0),
            "whole_step": lambda: update(batch, 0),
            "matmul": lambda: tf.matmul(square, square),
        }
    )
    flop_per_ms = 2 * 2048**3 / times.pop("matmul")
    return {**times, "step_at_matmul_rate": round(STEP_FLOP / flop_per_ms, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default=RESULTS / "train_step.json")
    parser.add_argument("--steps", type=int, default=16, help="in each trainer's turn")
    args = parser.parse_args()
    record = Record(args.output)
    from tf_crobust.data import open_source
    from tf_crobust.runtime import hardware

    images, labels = open_source(cr.DataConfig("mnist_5k")).read("train", 0, BATCH * args.steps)
    precision = hardware.resolve_precision("auto", hardware.get_strategy())
    inputs = images / np.float32(255), labels, precision
    record.measure("precision", lambda: precision)
    record.measure("ms_per_step", lambda: compare(*inputs))
    record.measure("ms_per_part", lambda: parts(*inputs))


if __name__ == "__main__":
    main()
