"""Accuracy against passes for each composite attack, and for PGD-40 at every point of the grid."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import tf_crobust as cr
from benchmarks.plain_halving import plain_halving
from benchmarks.record import FIGURES, RESULTS, Record
from tf_crobust.attacks import PGD, grid
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Pool
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load

THREAT, COUNT = cr.ThreatModel(0.3), 500
# For each attack, the option that scales its work and the values tried. The last is the default.
SWEEPS = {
    "pgd_comp_rt": ("pgd_steps", (30, 40)),
    "aaa_comp_rt": ("effort", (0.05, 0.15, 1)),
    "joint": ("effort", (0.03, 0.2, 1)),
}
GRID_POINTS = (1, 3, 10, 30, 100, 200, 300)


def cost(passes: dict[str, int]) -> int:
    """Passes per image, where a gradient counts as two."""
    return round((passes["forward"] + 2 * passes["gradient"]) / COUNT)


def by_name(inputs: tuple[Any, ...], attack: str, options: dict[str, Any]) -> dict[str, Any]:
    found = cr.evaluate(*inputs, THREAT, [attack], **options)
    return {"accuracy": found.accuracy[attack], "passes": cost(found.passes)}


def scanned(model: str, images: np.ndarray, labels: np.ndarray) -> tuple[Context, grid.Scan]:
    """A context, and the grid's margins for the examples that the grid leaves standing."""
    pool = Pool(
        model_for_attacks(Classifier(load(model), cr.ModelConfig(), images, labels), THREAT)
    )
    context = Context(pool, images, labels, THREAT, cr.AttackConfig())
    correct = np.flatnonzero(pool.judge(context.clean(np.arange(COUNT)), labels)[0] < 0)
    scan = grid.scan(context, correct, THREAT.grid())
    return context, scan.of(correct[~context.broken[correct]])


def halving(context: Context, scan: grid.Scan) -> dict[str, Any]:
    plain_halving(context, scan)
    standing = np.count_nonzero(~context.broken[scan.examples])
    return {"accuracy": standing / COUNT, "passes": cost(vars(context.pool.passes))}


def pgd_on_the_grid(context: Context, scan: grid.Scan, record: Record) -> None:
    """Each example's points are taken worst first, and it leaves as soon as one breaks it."""
    pool = context.pool

    def leg(last: dict[str, Any], first: int, stop: int) -> dict[str, Any]:
        standing, before = np.array(last["standing"].split(), int), cost(vars(pool.passes))
        for rank in range(first, stop):
            places = np.argsort(-scan.of(standing).margin, axis=1)[:, rank]
            around = np.zeros((COUNT, 3), np.float32)
            around[standing] = scan.transforms[places]
            PGD().search(context, standing, around)
            standing = standing[~context.broken[standing]]
        return {
            "accuracy": len(standing) / COUNT,
            "passes": last["passes"] + cost(vars(pool.passes)) - before,
            "standing": " ".join(map(str, standing)),
        }

    standing = " ".join(map(str, scan.examples))
    last = {"standing": standing, "passes": cost(vars(pool.passes))}
    for first, stop in zip((0, *GRID_POINTS), GRID_POINTS, strict=False):
        last = record.measure(f"pgd_on_grid {stop}", functools.partial(leg, last, first, stop))


def draw(record: Record, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), dpi=110, layout="constrained")
    panel = figure.subplots()
    titles = {name: name for name in SWEEPS}
    titles |= {"pgd_on_grid": "PGD-40 at 1 to 300 grid points", "halving": "Plain halving"}
    for (name, title), marker in zip(titles.items(), "s^oDX", strict=True):
        points = [point for key, point in record.figures.items() if key.split()[0] == name]
        passes, accuracy = np.array(sorted((p["passes"], p["accuracy"]) for p in points)).T
        panel.plot(passes, 100 * accuracy, marker=marker, label=title)
    panel.set(xscale="log", xlabel="Passes per image", ylabel="Accuracy left (%)")
    ticks = (300, 500, 1000, 2000, 5000, 10_000)
    panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a run of --defense=all on MNIST")
    parser.add_argument("--mnist", required=True, help="MNIST in its original order, as an .npz")
    parser.add_argument("--output", default=RESULTS / "composite_attacks.json")
    args = parser.parse_args()
    data, record = np.load(args.mnist), Record(args.output)
    images, labels = data["x_test"][:COUNT, ..., None], data["y_test"][:COUNT].astype(np.int32)
    inputs = args.model, images, labels
    record.measure("halving", lambda: halving(*scanned(*inputs)))
    pgd_on_the_grid(*scanned(*inputs), record)
    for attack, (option, values) in SWEEPS.items():
        for value in values:
            run = functools.partial(by_name, inputs, attack, {option: value})
            record.measure(f"{attack} {option}={value}", run)
    draw(record, FIGURES / f"{record.path.stem}.png")


if __name__ == "__main__":
    main()
