"""Work out every stored figure afresh from its evidence, and say where the two differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation.plan import EvaluationPlan, without
from tf_crobust.evidence import membership
from tf_crobust.evidence.curves import Measured
from tf_crobust.results import AT_RANDOM, Results, search
from tf_crobust.store import legacy, records, spool
from tf_crobust.threat import Threat, ThreatModel


class SetLimits(NamedTuple):
    """What one set of witnesses must stay within."""

    threat: Threat
    budgets: ThreatModel


def plan_of(found: Results, budgets: ThreatModel) -> tuple[EvaluationPlan, dict[str, SetLimits]]:
    """What the results owe, and the limits of each set of witnesses."""
    plan = EvaluationPlan.of(legacy.as_asked_today(found.settings))
    percents, lacking = legacy.curves_of_version(found.attack_version)
    curves = {name: curve for name, curve in plan.curves.items() if name not in lacking}
    plan = dataclasses.replace(plan, budgets=budgets, curves=curves)
    whole = plan.named | plan.standard_sets if percents else plan.witness_sets
    whole |= {name: t for name, t in plan.drawn_sets.items() if name in found.witness_sets}
    return plan, {name: SetLimits(threat, budgets) for name, threat in whole.items()} | {
        f"{name}_{percent}": SetLimits(threat, budgets.scaled(budget, percent))
        for name, (threat, budget) in curves.items()
        for percent in percents
    }


def problems_of_settings(found: Results, labels: np.ndarray) -> Iterator[str]:
    """Whether the record holds the examples, budgets and figures that its settings call for."""
    plan, sets = plan_of(found, found.threat)
    if not np.array_equal(found.verdicts["label"], labels):
        yield "labels: those in the verdicts are not those of the examples."
    if {found.num_examples, found.settings["num_examples"]} != {len(labels)}:
        yield f"num_examples: the results say {found.num_examples}, but there are {len(labels)}."
    sealed = found.fingerprints["search_fingerprint"]
    if sealed and sealed != search.fingerprint(found.settings, found.attack_version):
        yield "settings: the budgets, the effort or the attacks are not those that were run."
    named = [name for name in plan.named if name not in found.withheld]
    searched = [threat for threat in plan.searched if plan.column(threat) not in found.withheld]
    figures = [name for name, figure in found.accuracy.items() if figure is not None]
    proved = list(found.proofs.proved) if found.proofs else []
    verdicts = [*map(plan.column, searched), *(f"certified_{name}" for name in proved)]
    verdicts += [AT_RANDOM] * bool(found.random)
    for entry, stored, due in (
        ("accuracy", figures, ["clean", *named]),
        ("robust_accuracy", found.searched, [*map(found.threat.key, searched)]),
        ("certified_accuracy", found.certified, proved),
        ("verdicts", found.verdicts, ["label", "clean", *named, *verdicts]),
        ("curves", found.curves, plan.curves_given(found.withheld)),
        ("witness_sets", found.witness_sets, sets),
    ):
        if odd := sorted(set(stored) ^ set(due)):
            fault = "is there, but nothing measured it" if odd[0] in stored else "is missing"
            yield f"{entry}: {odd[0]} {fault}."
    for name in sets.keys() & found.witness_sets.keys():
        stored_terms, (threat, budgets) = found.witness_sets[name], sets[name]
        if records.build(ThreatModel, stored_terms["budgets"]) != budgets:
            yield f"{name}: its witnesses were found at other budgets than {budgets}."
        if stored_terms["threat"] != budgets.key(threat):
            yield f"{name}: its witnesses are not for the {budgets.key(threat)} threat."


def problems_of_figures(
    found: Results, plan: EvaluationPlan, images: np.ndarray, sets: dict[str, Measured]
) -> Iterator[str]:
    """Whether the figures are those that the sets of witnesses and the proofs give."""
    clean = found.verdicts["clean"]
    inside = {name: membership.by_sizes(s.sizes, plan.budgets.epsilon) for name, s in sets.items()}
    broken = {name: part.example for name, part in found.witnesses.items()}
    standing = {
        name: without(clean, [broken[name]] if name in broken else []) for name in found.accuracy
    }
    for name, figure in found.accuracy.items():
        if figure is not None:
            yield from compared(name, standing[name], found.verdicts[name], figure)
    robust = {
        found.threat.key(t): without(
            clean, [rows[inside[name][t]] for name, rows in broken.items()]
        )
        for t in Threat
    }
    for threat, figure in found.searched.items():
        yield from compared(threat, robust[threat], found.verdicts[f"robust_{threat}"], figure)
    standing |= {f"robust_{threat}": verdicts for threat, verdicts in robust.items()}
    for name, entry in found.withheld.items():
        if entry["broke"] != (broke := (clean & ~standing.get(name, clean)).sum()):
            yield f"{name}: the results count {entry['broke']} breaks, and the evidence {broke}."
    for threat, proved in (found.proofs.proved if found.proofs else {}).items():
        name = f"certified_{threat}"
        yield from compared(
            name, proved & robust[threat], found.verdicts[name], found.certified[threat]
        )
    for name in found.curves:
        yield from _problems_of_curve(found, plan, name, sets)
    for name, part in found.witnesses.items():
        shown = found.exhibits.get(f"{name}_clean")
        if shown is not None and not np.array_equal(
            shown, as_unit(spool.read(images, part.example[found.exhibited(name)]))
        ):
            yield f"{name}: the clean images on show are not those of its witnesses."


def _problems_of_curve(
    found: Results, plan: EvaluationPlan, name: str, sets: dict[str, Measured]
) -> Iterator[str]:
    curve, clean, budgets = plan.curves[name], found.verdicts["clean"], plan.budgets
    stored: dict[str, Any] = dict(found.curves[name])
    if percents := legacy.curves_of_version(found.attack_version)[0]:
        standing = [without(clean, [sets[f"{name}_{p}"].found.example]) for p in percents]
        standing.append(found.verdicts[plan.column(curve.threat)])
        derived = {
            "budget": budgets.budget(curve.budget) * np.array([*percents, 100]) / 100,
            "accuracy": np.mean(standing, axis=1),
        }
    else:
        steps = curve.lowest_steps(sets.values(), clean, budgets)
        derived = curve.record(steps, clean, budgets) | {"column": curve.smallest(steps, budgets)}
        stored["column"] = found.details[f"smallest_{name}"]
    for entry, due in derived.items():
        pair = np.array(stored[entry], float), np.array(due, float)
        if pair[0].shape != pair[1].shape or not np.allclose(*pair, 0, 1e-9, equal_nan=True):
            yield f"{name} curve: its {entry} is not what the witnesses give."


def compared(name: str, derived: np.ndarray, stored: np.ndarray, figure: float) -> Iterator[str]:
    """Whether a stored figure and its verdicts are those that the evidence gives."""
    if not abs(derived.mean() - figure) <= 1e-9:
        yield f"{name}: the results say {figure:.2%}, but the evidence gives {derived.mean():.2%}."
    elif not np.array_equal(derived, stored):
        yield f"{name}: the verdict on example {np.argmax(derived != stored)} has no evidence."
