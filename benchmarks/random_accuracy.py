"""The random accuracy against a linear model's closed form, its interval's coverage, its cost."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from scipy import stats

import tf_crobust as cr
from benchmarks.record import RESULTS, Record
from tf_crobust.evaluation import random_draws

SIDE, EPSILON, BRIGHTNESS, TRIALS = 8, 0.05, 0.03, 200
THREAT = cr.ThreatModel(EPSILON, 0, 0, max_brightness=BRIGHTNESS)


def linear(images: tf.Tensor) -> tf.Tensor:
    """Class 1 where the mean pixel is above a half."""
    lead = tf.reduce_mean(images, (1, 2, 3)) - 0.5
    return tf.stack([0 * lead, lead], axis=1) - 1


def chance_right(greys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The brightness is even, and the mean of 64 pixels of noise is as good as normal."""
    spread = EPSILON / np.sqrt(3) / SIDE

    def integral(lead: np.ndarray) -> np.ndarray:
        return lead * stats.norm.cdf(lead / spread) + spread * stats.norm.pdf(lead / spread)

    above = (integral(greys - 0.5 + BRIGHTNESS) - integral(greys - 0.5 - BRIGHTNESS)) / BRIGHTNESS
    return np.where(labels, above / 2, 1 - above / 2)


def population(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Two classes of plain grey images that overlap a little."""
    labels = (rng := np.random.default_rng(seed)).integers(2, size=count)
    return np.clip(rng.normal(0.42 + 0.16 * labels, 0.05), 0.1, 0.9), labels


def evaluated(greys: np.ndarray, labels: np.ndarray, **options: Any) -> cr.Results:
    images = greys[:, None, None, None] * np.ones((1, SIDE, SIDE, 1))
    return cr.evaluate(linear, images, labels, THREAT, ["none"], input_range=1, **options)


def closed_form() -> dict[str, Any]:
    examples = population(1000, 0)
    found = evaluated(*examples, random_draws=200)
    return {"measured": found.random_accuracy, "due": float(chance_right(*examples).mean())}


def coverage(count: int) -> dict[str, Any]:
    """Each trial is a whole evaluation, of fresh images under another seed."""
    truth = chance_right(*population(10**6, 0)).mean()
    trials = (evaluated(*population(count, 1 + seed), seed=seed) for seed in range(TRIALS))
    low, high = np.transpose([found.intervals["at_random"] for found in trials])
    covered = int(((low <= truth) & (truth <= high)).sum())
    return {"truth": truth, "trials": TRIALS, "covered": covered, "width": np.mean(high - low)}


def cost(model: str, cifar10: str, count: int, budgets: dict[str, Any]) -> dict[str, Any]:
    """The CPU seconds of a default evaluation, and of the draws within it."""
    measure, seconds = random_draws.measure, []

    def timed(*arguments: Any) -> Any:
        began = time.process_time()
        found = measure(*arguments)
        seconds.append(time.process_time() - began)
        return found

    with mock.patch.object(random_draws, "measure", timed):
        began = time.process_time()
        found = cr.evaluate_dataset(model, {"dataset": cifar10}, budgets, num_examples=count)
    whole = time.process_time() - began
    return {"seconds": whole, "added": sum(seconds) / (whole - sum(seconds)), **found.figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", required=True)
    parser.add_argument("--output", default=RESULTS / "random_accuracy.json")
    args = parser.parse_args()
    record, model = Record(args.output), str(Path(__file__).parent / "models/cifar10_all.keras")
    record.measure("closed form", closed_form)
    for count in (5, 20):
        record.measure(f"coverage on {count}", functools.partial(coverage, count))
    # The draws weigh most where every image breaks at once.
    for name, count, budgets in (
        ("camera", 20, {"preset": "camera"}),
        ("all break", 100, {"epsilon": 0.25}),
        ("all break", 500, {"epsilon": 0.25}),
    ):
        job = functools.partial(cost, model, args.cifar10, count, budgets)
        record.measure(f"cost: {name}, {count}", job)


if __name__ == "__main__":
    main()
