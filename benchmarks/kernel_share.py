"""How much of a verdict's time is the device's work, and how often the host waits for it."""

import argparse
import functools
import time
from collections import Counter
from typing import Any
from unittest import mock

import numpy as np

import tf_crobust as cr
from benchmarks.record import RESULTS, Record
from tf_crobust.attacks.pool import Pool


def profiled(images: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Each compiled call is charged its graph's median time, which leaves compiling out."""
    times: dict[Any, list[float]] = {}
    counts: Counter[str] = Counter()
    compiled, decide = Pool._call, Pool.decide

    def timed_call(pool: Pool, *key: Any) -> Any:
        def call(inputs: Any, state: Any) -> Any:
            steps, began = int(inputs["steps_per_call"][0]), time.perf_counter()
            state = compiled(pool, *key)(inputs, state)
            state["done"].numpy()
            times.setdefault((key, pool.quick, steps), []).append(time.perf_counter() - began)
            counts.update(steps=steps, round_trips=1)
            return state

        return call

    def counted_decide(pool: Pool, points: np.ndarray, *rest: Any) -> Any:
        counts.update(round_trips=-(-len(points) // pool.size))
        return decide(pool, points, *rest)

    with mock.patch.multiple(Pool, _call=timed_call, decide=counted_decide):
        found = cr.evaluate("mnist_composition", images, labels)
    inside = sum(len(each) * np.median(each) for each in times.values() if len(each) > 2)
    return {
        "seconds": found.seconds,
        "share_in_compiled_steps": round(inside / found.seconds, 3),
        "steps_per_round_trip": round(counts["steps"] / counts["round_trips"], 1),
        "robust_accuracy": found.robust_accuracy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--output", default=RESULTS / "kernel_share.json")
    args = parser.parse_args()
    data, record = np.load(args.mnist), Record(args.output)
    for count in (50, 500):
        examples = data["x_test"][:count], data["y_test"][:count]
        record.measure(str(count), functools.partial(profiled, *examples))


if __name__ == "__main__":
    main()
