"""Run what a config asks for, and turn the breaks into verdicts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.witnesses import Witnesses, merge
from tf_crobust.bounds.proofs import Proofs
from tf_crobust.bounds.search import Outcome
from tf_crobust.config import ATTACK_THREATS, AttackConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import curves, diagnostics, membership
from tf_crobust.evaluation.stages import Bench, Stage
from tf_crobust.evaluation.standard import standard
from tf_crobust.evaluation.suite import Suite
from tf_crobust.threat import THREATS, ThreatModel

_EXHIBITS = 8


def named_attacks(config: AttackConfig) -> list[str]:
    """Those asked for, and the two parts of each union, which it has to run anyway."""
    names = [name for name in config.attacks if name not in ("standard", "none")]
    for name in list(names):
        if ATTACK_THREATS[name] == "union":
            names += name.split("_union_")
    return list(dict.fromkeys(names))


def standard_threats(config: AttackConfig) -> set[str]:
    asked = config.threats if "standard" in config.attacks else ()
    return {*asked, *(curves.CURVES[curve][0] for curve in config.curves)}


def searched_threats(config: AttackConfig) -> list[str]:
    searched = standard_threats(config) | {ATTACK_THREATS[name] for name in named_attacks(config)}
    if {"linf", "rt"} <= searched:
        searched.add("union")
    return [threat for threat in THREATS if threat in searched]


def standard_sets(config: AttackConfig) -> dict[str, str]:
    """The threat of each set of `standard`'s witnesses.

    `standard.npz` has one witness per example, so each narrower threat has a set as well.
    """
    if not (threats := standard_threats(config)):
        return {}
    widest = "union" if {"linf", "rt"} <= threats else max(threats, key=THREATS.index)
    widest = "composition" if "composition" in threats else widest
    narrower = [t for t in ("linf", "rt") if t != widest and t in searched_threats(config)]
    return {"standard": widest, **{f"standard_{threat}": threat for threat in narrower}}


def without(correct: np.ndarray, broken: np.ndarray) -> np.ndarray:
    standing = correct.copy()
    standing[broken] = False
    return standing


class Findings:
    """Everything in the results that attacks and proofs decide.

    Args:
        prove: from which examples are correct to their proofs, and the seconds that those took.
    """

    def __init__(
        self, bench: Bench, prove: Callable[[np.ndarray], tuple[Proofs, float]] | None = None
    ) -> None:
        self._bench, config = bench, bench.config
        self.witnesses: dict[str, Witnesses] = {}
        self.witness_sets: dict[str, dict[str, Any]] = {}
        self.correct = bench.run("clean", np.arange(len(bench.labels)), _classify).value["correct"]
        self.warnings = list(diagnostics.of_clean_pass(bench, self.correct))
        suite = Suite(bench, np.flatnonzero(self.correct))
        self.proofs: Proofs | None
        self.proofs, seconds = prove(self.correct) if prove else (None, 0.0)
        if self.proofs and not config.attack_proved:
            bench.proved = self.proofs.proved
        adds_noise = set(searched_threats(config)) - {"rt"}
        if adds_noise and (
            masking := diagnostics.of_gradients(bench, suite.unproved("composition").examples)
        ):
            bench.masked = True
            self.warnings.append(masking)
        self.verdicts = {"clean": self.correct}
        for name in named_attacks(config):
            threat = ATTACK_THREATS[name]
            found = self._keep(name, threat, _found_by(suite.unproved(threat).named(name)))
            self.verdicts[name] = without(self.correct, found.example)
        self.accuracy = {name: float(right.mean()) for name, right in self.verdicts.items()}
        stages = self._run_standard(suite, standard_threats(config))
        self.warnings += diagnostics.of_square(self.accuracy, stages, len(self.correct))
        self.robust_accuracy = self._judge(searched_threats(config))
        self.curves = {curve: self._trace(curve) for curve in config.curves}
        if self.curves:  # Their breaks count like any other.
            self.robust_accuracy = self._judge(searched_threats(config))
            for curve, points in self.curves.items():
                points["accuracy"][-1] = float(
                    self.verdicts[f"robust_{curves.CURVES[curve][0]}"].mean()
                )
        self.stages = [stage.record for stage in bench.done.values() if stage.record["attacked"]]
        self.warnings += diagnostics.of_non_finite(bench.engine.passes.non_finite)
        self.certified_accuracy: dict[str, float | None] = dict.fromkeys(THREATS)
        self.proving = self._count_proofs(self.proofs, seconds) if self.proofs else None

    def exhibits(self) -> Arrays:
        """For the first witnesses of each set, the clean image and the class that it became."""
        bench, shown = self._bench, {}
        for name, found in self.witnesses.items():
            if len(found.example) and self.witness_sets[name]["percent"] == 100:
                examples = found.example[:_EXHIBITS]
                scores = bench.engine.decide(found.image[:_EXHIBITS], bench.labels[examples])[0]
                shown[f"{name}_clean"] = as_unit(bench.images[examples])
                shown[f"{name}_predicted"] = scores.argmax(axis=1)
        return shown

    def _keep(
        self,
        name: str,
        threat: str,
        parts: Sequence[Witnesses],
        budgets: ThreatModel | None = None,
        percent: int = 100,
    ) -> Witnesses:
        self.witnesses[name] = merge(parts, self._bench.images.shape[1:])
        budgets = budgets or self._bench.threat
        self.witness_sets[name] = {
            "threat": threat,
            "budgets": dataclasses.asdict(budgets),
            "percent": percent,
        }
        return self.witnesses[name]

    def _run_standard(self, suite: Suite, threats: set[str]) -> list[Stage]:
        if not threats:
            return []
        stages = standard(suite, threats)
        parts = _found_by(stages)
        inside = [self._within(part) for part in parts]
        for name, threat in standard_sets(self._bench.config).items():
            own = parts
            if name != "standard":
                own = [part.take(rows[threat]) for part, rows in zip(parts, inside, strict=True)]
            self._keep(name, threat, own)
        return stages

    def _within(self, found: Witnesses) -> dict[str, np.ndarray]:
        return membership.within(found, self._bench.images, self._bench.threat)

    def _judge(self, searched: list[str]) -> dict[str, float | None]:
        """A witness counts against its set's threat, and any other that its pixels lie within."""
        robust = {threat: self.correct.copy() for threat in THREATS}
        for name, found in self.witnesses.items():
            inside = self._within(found)
            inside[self.witness_sets[name]["threat"]][:] = True
            for threat in THREATS:
                robust[threat][found.example[inside[threat]]] = False
        robust["union"] &= robust["linf"] & robust["rt"]
        robust["composition"] &= robust["union"]
        self._unbroken = robust
        self.verdicts |= {f"robust_{threat}": robust[threat] for threat in searched}
        return {name: float(robust[name].mean()) if name in searched else None for name in THREATS}

    def _count_proofs(self, proofs: Proofs, seconds: float) -> dict[str, Any]:
        """Adds the proved verdicts, and says for each search what stopped the unknown examples."""
        for threat, proved in proofs.proved.items():
            if (both := proved & ~self._unbroken[threat]).any():
                raise RuntimeError(
                    f"Example {both.argmax()} is both proved and broken under {threat}. That is a "
                    "fault in tf_crobust: publish no proof of this model, and please report it."
                )
            self.verdicts[f"certified_{threat}"] = proved
            self.certified_accuracy[threat] = float(proved.mean())
        stops = (Outcome.FAILS_AT_A_TRANSFORM, Outcome.OUT_OF_CELLS)
        return {
            "cells": int(sum(cells.sum() for cells in proofs.cells.values())),
            "seconds": round(seconds, 1),
            "unknown": {
                threat: {
                    stop.name.lower(): int((ends[self._unbroken[threat]] == stop).sum())
                    for stop in stops
                }
                for threat, ends in proofs.outcomes.items()
            },
        }

    def _trace(self, curve: str) -> dict[str, list[float]]:
        threat, budget = curves.CURVES[curve]
        standing = self.verdicts[f"robust_{threat}"]
        points = [(getattr(self._bench.threat, budget), float(standing.mean()))]
        broken = np.flatnonzero(self.correct & ~standing)
        for percent, budgets, stages in curves.descend(self._bench, curve, broken):
            found = self._keep(f"{curve}_{percent}", threat, _found_by(stages), budgets, percent)
            accuracy = float(without(self.correct, found.example).mean())
            points.insert(0, (getattr(budgets, budget), accuracy))
        return {"budget": [x for x, _ in points], "accuracy": [y for _, y in points]}


def _found_by(stages: Sequence[Stage]) -> list[Witnesses]:
    return [stage.found for stage in stages]


def _classify(arena: Arena, examples: np.ndarray) -> Arrays:
    def work(block: slice) -> Arrays:
        rows = examples[block]
        return {"correct": ~arena.engine.is_wrong(arena.clean(rows), arena.labels[rows])}

    arena.expect(len(examples))
    return arena.in_blocks(examples, work)
