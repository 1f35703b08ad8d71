"""A certified model's proved and attacked accuracy against ε, and its proofs against their cost.

It then gives the proved examples to a far longer attack, which must break none.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

import tf_crobust as cr
from benchmarks.record import FIGURES, RESULTS, Record
from tf_crobust.evaluation.recorded import read_examples
from tf_crobust.report import figures
from tf_crobust.report.words import THREAT_NAMES

SHARES_OF_EPSILON = (0.5, 1.0, 1.5)
EFFORT = 10


def by_cells(found: cr.Results) -> dict[str, Any]:
    """The share of examples that are proved within each number of cells."""
    assert found.proofs is not None
    budgets = np.geomspace(2000, found.settings["cells"], 25).round()
    spent = sum(found.proofs.cells.values())
    proved = {
        threat: [np.mean(found.proofs.proved[threat] & (spent <= most)) for most in budgets]
        for threat in ("rt", "composition")
    }
    return {"cells": budgets.tolist(), "examples": found.num_examples, **proved}


def at_epsilon(found: cr.Results, epsilon: float, args: argparse.Namespace) -> dict[str, Any]:
    count, verdicts = args.num_examples, found.verdicts
    if epsilon != found.threat.epsilon:
        budgets = dataclasses.asdict(found.threat) | {"epsilon": epsilon}
        config = cr.AttackConfig(
            threats=("linf", "composition"), certify=True, cells=found.settings["cells"]
        )
        data = {"dataset": args.mnist}
        verdicts = cr.evaluate_dataset(
            args.model, data, budgets, config, num_examples=count
        ).verdicts
    names = [
        f"{kind}_{threat}" for kind in ("robust", "certified") for threat in ("linf", "composition")
    ]
    return {"epsilon": epsilon, "examples": count, **{n: verdicts[n][:count].mean() for n in names}}


def attack_on_proved(found: cr.Results, threat: str, args: argparse.Namespace) -> dict[str, Any]:
    proved = found.verdicts[f"certified_{threat}"]
    images, labels = (part[proved] for part in read_examples(found, args.mnist))
    attacked = cr.evaluate(
        args.model, images, labels, found.threat, threats=[threat], effort=EFFORT
    )
    broken = int(np.sum(~attacked.verdicts[f"robust_{threat}"]))
    return {"effort": EFFORT, "proved": len(labels), "broken": broken}


def draw(cells: dict[str, Any], points: list[dict[str, Any]]) -> bytes:
    figure, (by_epsilon, by_cost) = figures.canvas(2)
    epsilons = [point["epsilon"] for point in points]
    for threat, colour in (("linf", figures.BLUE), ("composition", figures.ORANGE)):
        for kind, style, words in (
            ("robust", "o--", "under attack"),
            ("certified", "s-", "proved"),
        ):
            accuracy = [point[f"{kind}_{threat}"] for point in points]
            label = f"{THREAT_NAMES[threat]}, {words}"
            by_epsilon.plot(epsilons, accuracy, style, color=colour, label=label)
    by_epsilon.set(
        xlabel="ε", xticks=epsilons, ylabel=f"Accuracy on {points[0]['examples']} images"
    )
    for threat, colour in (("rt", "#1b8a5a"), ("composition", figures.ORANGE)):
        by_cost.plot(cells["cells"], cells[threat], color=colour, label=THREAT_NAMES[threat])
    by_cost.set(
        xscale="log",
        xlabel="Cells spent on an example",
        ylabel=f"Proved, of {cells['examples']:,} images",
    )
    for panel in (by_epsilon, by_cost):
        panel.set_ylim(0, 1.02)
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="y", alpha=0.3)
        panel.legend(fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figures.png(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--results_dir", required=True, help="of crobust evaluate --certify")
    parser.add_argument("--num_examples", type=int, default=50, help="at each other ε")
    parser.add_argument("--output", type=Path, default=RESULTS / "certified_small_noise.json")
    args = parser.parse_args()
    found, record = cr.Results.load(args.results_dir), Record(args.output)
    cells = record.measure("by_cells", functools.partial(by_cells, found))
    epsilons = [round(share * found.threat.epsilon, 6) for share in SHARES_OF_EPSILON]
    points = [
        record.measure(f"epsilon_{e}", functools.partial(at_epsilon, found, e, args))
        for e in epsilons
    ]
    (FIGURES / f"{args.output.stem}.png").write_bytes(draw(cells, points))
    for threat in ("composition", "rt", "linf"):
        record.measure(f"proved_{threat}", functools.partial(attack_on_proved, found, threat, args))


if __name__ == "__main__":
    main()
