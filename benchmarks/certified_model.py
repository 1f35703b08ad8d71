"""A certified model's proofs against their cost, and a check of the attack by plain sampling.

No gradient shows the choice of a window. So each example that stands unproved also meets random
transforms with noise that pulls its centre of mass: by plain sampling, and by `standard`'s stage.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from matplotlib.ticker import PercentFormatter

import tf_crobust as cr
from benchmarks.record import FIGURES, RESULTS, Record
from tf_crobust.attacks.pull import Pull
from tf_crobust.evaluation.verification.recorded import read_examples
from tf_crobust.report import figures
from tf_crobust.report.words import THREAT_NAMES

SAMPLES = 2000


def by_cells(found: cr.Results) -> dict[str, Any]:
    """The share of examples that are proved within each number of cells."""
    assert found.proofs is not None
    budgets = np.geomspace(1000, found.settings["cells"], 25).round()
    spent = sum(found.proofs.cells.values())
    proved = {
        threat: [np.mean(found.proofs.proved[threat] & (spent <= most)) for most in budgets]
        for threat in ("rt", "composition")
    }
    return {"cells": budgets.tolist(), "examples": found.num_examples, **proved}


def by_sampling(found: cr.Results, mnist: str) -> dict[str, Any]:
    """What sampling breaks of the unknown examples, and of some that `standard` broke."""
    images, labels = read_examples(found, mnist)[0], found.verdicts["label"]
    network, threat, rng = cr.models.load(found.model_name), found.threat, np.random.default_rng(0)

    @tf.function
    def worst_margin(image: tf.Tensor, label: tf.Tensor, rows: tf.Tensor, noise: tf.Tensor) -> Any:
        points = cr.warp.warp_many(image[None], rows[None])[0] + threat.epsilon * noise
        return tf.reduce_max(cr.losses.margin(network(tf.clip_by_value(points, 0, 1)), label))

    def breaks(example: int) -> bool:
        rows = threat.space.clip(threat.space.at(rng.uniform(-1.3, 1.3, (SAMPLES, 3))))
        places = np.indices(images.shape[1:3]) - (images.shape[1] - 1) / 2
        noise = np.sign(np.tensordot(rng.normal(size=(SAMPLES, 2)), places, 1))[..., None]
        image, label = np.float32(images[example] / 255), np.full(SAMPLES, labels[example])
        return bool(worst_margin(image, label, rows, np.float32(noise)) >= 0)

    stands, proved = (found.verdicts[f"{kind}_composition"] for kind in ("robust", "certified"))
    groups = {"unknown": stands & ~proved, "broken": found.verdicts["clean"] & ~stands}
    return {
        name: {"examples": len(chosen), "broken_by_sampling": sum(map(breaks, chosen))}
        for name, rows in groups.items()
        for chosen in [np.flatnonzero(rows)[: 100 if name == "broken" else None]]
    }


def by_pull(found: cr.Results, mnist: str) -> dict[str, int]:
    """What the last stage of `standard` breaks of the unknown examples."""
    unknown = found.verdicts["robust_composition"] & ~found.verdicts["certified_composition"]
    examples = read_examples(found, mnist)[0][unknown], found.verdicts["label"][unknown]
    pulled = cr.evaluate(found.model_name, *examples, found.threat, [Pull()])
    return {"examples": int(unknown.sum()), "broken": len(pulled.witnesses["pull"].example)}


def draw(costs: dict[str, dict[str, Any]]) -> bytes:
    figure, panels = figures.canvas(len(costs))
    for panel, (title, cells) in zip(panels, costs.items(), strict=True):
        for threat, colour in (("rt", figures.BLUE), ("composition", figures.ORANGE)):
            panel.plot(cells["cells"], cells[threat], color=colour, label=THREAT_NAMES[threat])
        panel.set(title=title, xscale="log", ylim=(0, 1.02), xlabel="Cells spent on an example")
        panel.set_ylabel(f"Proved, of {cells['examples']:,} images")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="y", alpha=0.3)
        panel.legend(fontsize=8, loc="upper left")
    return figures.png(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_dirs", nargs="+", help="of crobust evaluate --certify")
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--output", type=Path, default=RESULTS / "certified.json")
    args, costs = parser.parse_args(), {}
    record = Record(args.output)
    for found in map(cr.Results.load, args.results_dirs):
        record.measure(found.model_name, functools.partial(by_sampling, found, args.mnist))
        record.measure(f"{found.model_name}: pull", functools.partial(by_pull, found, args.mnist))
        costs[f"ε = {found.threat.epsilon:g}"] = by_cells(found)
    (FIGURES / f"{args.output.stem}.png").write_bytes(draw(costs))


if __name__ == "__main__":
    main()
