"""Work out every stored figure afresh from its evidence, and say where the two differ."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tf_crobust.config import AttackConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import curves, findings, identity
from tf_crobust.results import Results
from tf_crobust.store import records
from tf_crobust.threat import THREATS


def problems_of_settings(found: Results, labels: np.ndarray) -> Iterator[str]:
    """Whether the record holds the examples, budgets and figures that its settings call for."""
    config = records.pick(AttackConfig, found.settings)
    if not np.array_equal(found.verdicts["label"], labels):
        yield "labels: those in the verdicts are not those of the examples."
    if {found.num_examples, found.settings["num_examples"]} != {len(labels)}:
        yield f"num_examples: the results say {found.num_examples}, but there are {len(labels)}."
    sealed = found.fingerprints["search_fingerprint"]
    if sealed and sealed != identity.search_fingerprint(found.settings, found.attack_version):
        yield "settings: the budgets, the effort or the attacks are not those that were run."
    named, searched = findings.named_attacks(config), findings.searched_threats(config)
    budgets = dict.fromkeys([*named, *findings.standard_sets(config)], found.threat)
    for curve in config.curves:
        budgets |= {f"{curve}_{p}": curves.at(found.threat, curve, p) for p in curves.PERCENTS}
    proved = list(found.proofs.proved) if found.proofs else []
    verdicts = [f"robust_{name}" for name in searched] + [f"certified_{name}" for name in proved]
    for entry, stored, due in (
        ("accuracy", found.accuracy, ["clean", *named]),
        ("robust_accuracy", found.searched, searched),
        ("certified_accuracy", found.certified, proved),
        ("verdicts", found.verdicts, ["label", "clean", *named, *verdicts]),
        ("curves", found.curves, config.curves),
        ("witness_sets", found.witness_sets, budgets),
    ):
        if odd := sorted(set(stored) ^ set(due)):
            fault = "is there, but nothing measured it" if odd[0] in stored else "is missing"
            yield f"{entry}: {odd[0]} {fault}."
    for name in budgets.keys() & found.witness_sets.keys():
        if found.witness_sets[name]["budgets"] != dataclasses.asdict(budgets[name]):
            yield f"{name}: its witnesses were found at other budgets than {budgets[name]}."


def problems_of_figures(
    found: Results, images: np.ndarray, inside: dict[str, dict[str, np.ndarray]]
) -> Iterator[str]:
    """`inside` has, for each set of witnesses and each threat, which of them lie within it."""
    clean = found.verdicts["clean"]
    standing = {name: findings.without(clean, w.example) for name, w in found.witnesses.items()}
    for name, figure in found.accuracy.items():
        yield from compared(name, standing.get(name, clean), found.verdicts[name], figure)
    robust = {threat: clean.copy() for threat in THREATS}
    for name, part in found.witnesses.items():
        for threat in THREATS:
            robust[threat][part.example[inside[name][threat]]] = False
    for threat, figure in found.searched.items():
        yield from compared(threat, robust[threat], found.verdicts[f"robust_{threat}"], figure)
    for threat, proved in (found.proofs.proved if found.proofs else {}).items():
        name = f"certified_{threat}"
        yield from compared(
            name, proved & robust[threat], found.verdicts[name], found.certified[threat]
        )
    for curve, points in found.curves.items():
        threat, budget = curves.CURVES[curve]
        percents = sorted(curves.PERCENTS)
        due = {
            "budget": [getattr(found.threat, budget) * p / 100 for p in (*percents, 100)],
            "accuracy": [
                *(standing[f"{curve}_{p}"].mean() for p in percents),
                robust[threat].mean(),
            ],
        }
        for axis, values in due.items():
            if len(points[axis]) != len(values) or not np.allclose(points[axis], values, 0, 1e-9):
                yield f"{curve} curve: its {axis} is not what the witnesses give."
    for name, part in found.witnesses.items():
        shown = found.exhibits.get(f"{name}_clean")
        if shown is not None and not np.array_equal(
            shown, as_unit(images[part.example[: len(shown)]])
        ):
            yield f"{name}: the clean images on show are not those of its witnesses."


def compared(name: str, derived: np.ndarray, stored: np.ndarray, figure: float) -> Iterator[str]:
    if not abs(derived.mean() - figure) <= 1e-9:
        yield f"{name}: the results say {figure:.2%}, but the evidence gives {derived.mean():.2%}."
    elif not np.array_equal(derived, stored):
        yield f"{name}: the verdict on example {np.argmax(derived != stored)} has no evidence."
