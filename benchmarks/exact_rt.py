"""The default RT figure, against dense grids."""

import argparse
import functools
import tempfile
from typing import Any

import tf_crobust as cr
from benchmarks.record import RESULTS, Record

# The limits, and the angles and the shifts of a dense grid within them.
WIDE = {"turned": (180, 1, 361, 9), "shifted": (30, 8, 31, 33)}


def figures(found: cr.Results) -> dict[str, Any]:
    return {**found.searched, "examples": found.num_examples, "seconds": found.seconds}


def wide(name: str, mnist: str) -> dict[str, Any]:
    """An ordinary network, trained briefly within the same limits."""
    turn, shift, *points = WIDE[name]
    threat, data = cr.ThreatModel(0, turn, shift), cr.DataConfig(mnist)
    with tempfile.TemporaryDirectory() as run:
        cr.train(cr.TrainConfig(data, threat, "rt", 3.0, network="strided_cnn", rt_draws=3), run)
        attacks = {"standard": "standard", "paper": "rt", "dense": cr.attacks.Grid(*points)}
        configs = {key: cr.AttackConfig([attack], ["rt"]) for key, attack in attacks.items()}
        return {
            key: figures(cr.evaluate_dataset(run, config=config, num_examples=200))
            for key, config in configs.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--output", default=RESULTS / "exact_rt.json")
    args = parser.parse_args()
    record = Record(args.output)
    for name in WIDE:
        record.measure(name, functools.partial(wide, name, args.mnist))


if __name__ == "__main__":
    main()
