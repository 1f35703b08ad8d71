"""Join the parts of an evaluation into its figures. Witnesses go to disk as they come."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from tf_crobust import warp
from tf_crobust.attacks.engine.pool import Arrays, Pool
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import diagnostics, random_draws, withholding
from tf_crobust.evaluation.part import Part
from tf_crobust.evaluation.plan import EvaluationPlan
from tf_crobust.evidence.witnesses import Witnesses, none_of
from tf_crobust.findings import Finding
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.record import Proofs
from tf_crobust.results import AT_RANDOM
from tf_crobust.store import spool
from tf_crobust.threat import Threat

# The page shows so many witnesses.
_EXHIBITS = 8


def merge(
    plan: EvaluationPlan,
    measured: Iterable[Part],
    pool: Pool,
    images: np.ndarray,
    labels: np.ndarray,
    draws: int,
) -> dict[str, Any]:
    """The fields of `Results` that attacks, proofs and so many draws of each image decide."""
    parts, witnesses = _gathered(plan, measured, images.shape[1:])
    every, unsearched, steps, details = (
        _joined([getattr(part, name) for part in parts])
        for name in ("verdicts", "unsearched", "steps", "details")
    )
    withheld = withholding.withheld(unsearched, every)
    curves = {}
    for name in plan.curves_given(withheld):
        details[f"smallest_{name}"] = plan.curves[name].smallest(steps[name], plan.budgets)
        curves[name] = plan.curves[name].record(steps[name], every["clean"], plan.budgets)
    columns = ["clean", *plan.named, *map(plan.column, plan.searched)]
    verdicts = {name: every[name] for name in columns if name not in withheld}
    proofs = Proofs.joined([part.proofs for part in parts if part.proofs])
    for name, proved in proofs.proved.items() if proofs else ():
        verdicts[plan.column(Threat.named(name), "certified")] = proved
    drawn = random_draws.joined([part.drawn for part in parts if part.drawn]) if draws else None
    verdicts |= {AT_RANDOM: drawn.shares} if drawn else {}
    shares, stages = {name: float(rows.mean()) for name, rows in verdicts.items()}, _stages(parts)
    accuracy, key = {name: shares.get(name) for name in ("clean", *plan.named)}, plan.budgets.key
    missed = {name: threat for name, threat in plan.drawn_sets.items() if name in witnesses}
    shown = _exhibits(plan, witnesses, drawn, pool, images, labels)
    return {
        "accuracy": accuracy,
        "robust_accuracy": {key(t): shares.get(plan.column(t)) for t in Threat},
        "certified_accuracy": {key(t): shares.get(plan.column(t, "certified")) for t in Threat},
        "random_accuracy": shares.get(AT_RANDOM),
        "random": drawn and random_draws.record(drawn, draws, plan.budgets),
        "withheld": withheld,
        "verdicts": {"label": labels, **verdicts},
        "details": details,
        "witnesses": witnesses,
        "witness_sets": {
            name: {"threat": key(threat), "budgets": plan.budgets.record()}
            for name, threat in (plan.witness_sets | missed).items()
        },
        "curves": curves,
        "stages": stages,
        "proofs": proofs,
        "proving": proofs and _proving(plan, proofs, every, sum(p.proof_seconds for p in parts)),
        "exhibits": shown | parts[0].weakness,
        "noticed": [
            *withholding.findings_of(plan, withheld),
            *diagnostics.of_clean_pass(pool, labels, shares["clean"]),
            *[Finding("masked_gradients", part.masking) for part in parts if part.masking][:1],
            *diagnostics.of_square(shares, stages, len(labels)),
            *diagnostics.of_non_finite(pool.passes.non_finite),
            *diagnostics.of_audits(stages),
            *diagnostics.of_draws([witnesses[name].example for name in missed if plan.standard]),
        ],
    }


def _gathered(
    plan: EvaluationPlan, measured: Iterable[Part], image_shape: tuple[int, ...]
) -> tuple[list[Part], dict[str, Witnesses]]:
    """The parts without their witnesses, and each set of witnesses whole."""
    parts, empty = [], none_of(image_shape, len(plan.budgets.space.names))
    spools: dict[str, list[spool.Spool]] = {name: [] for name in plan.witness_sets}
    for part in measured:
        for name, found in part.witnesses.items():
            placed = found._replace(example=found.example + part.first)
            spools[name] = spools.get(name) or [spool.Spool(a.shape[1:], a.dtype) for a in empty]
            for store, rows in zip(spools[name], placed, strict=True):
                store.append(rows)
        part.witnesses.clear()
        parts.append(part)
    return parts, {name: Witnesses(*(s.array() for s in each)) for name, each in spools.items()}


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _stages(parts: list[Part]) -> list[dict[str, Any]]:
    """One record for the stages of each kind, with the sums of their counts."""
    totals: dict[tuple[Any, ...], dict[str, Any]] = {}
    for record in (record for part in parts for record in part.stages):
        total = totals.setdefault((record["name"], record.get("curve"), record.get("audit")), {})
        for name, value in record.items():
            is_count = not isinstance(value, str | bool)
            total[name] = round(total.get(name, 0) + value, 2) if is_count else value
    return list(totals.values())


def _proving(
    plan: EvaluationPlan, proofs: Proofs, verdicts: Arrays, seconds: float
) -> dict[str, Any]:
    """What the proofs cost, and for each search what stopped the unknown examples."""
    standing = {key: verdicts[plan.column(Threat.named(key))] for key in proofs.proved}
    for key, proved in proofs.proved.items():
        if (both := proved & ~standing[key]).any():
            raise RuntimeError(
                f"Example {both.argmax()} is both proved and broken under {key}. That is a "
                "fault in tf_crobust: publish no proof of this model, and please report it."
            )
    stops = (ProofStatus.FAILS_AT_A_TRANSFORM, ProofStatus.OUT_OF_CELLS)
    return {
        "cells": int(sum(cells.sum() for cells in proofs.cells.values())),
        "seconds": round(seconds, 1),
        "unknown": {
            key: {stop.name.lower(): int((ends[standing[key]] == stop).sum()) for stop in stops}
            for key, ends in proofs.outcomes.items()
        },
    }


def _exhibits(
    plan: EvaluationPlan,
    witnesses: dict[str, Witnesses],
    drawn: random_draws.Drawn | None,
    pool: Pool,
    images: np.ndarray,
    labels: np.ndarray,
) -> Arrays:
    """For some of the witnesses: the clean image, the class, both confidences, what mattered."""
    if not (name := plan.shown_set) or not len((found := witnesses[name]).example):
        return {}
    examples = drawn.examined if drawn else found.example
    picks = np.linspace(0, len(examples) - 1, min(_EXHIBITS, len(examples))).astype(int)
    rows, examples = np.searchsorted(found.example, examples[picks]), examples[picks]
    points = as_unit(spool.read(images, examples)), spool.read(found.image, rows)
    scores = np.stack([pool.decide(part, labels[examples])[0] for part in points], axis=1)
    shown = {f"{name}_rows": rows, f"{name}_clean": points[0]}
    shown |= {f"{name}_predicted": scores[:, 1].argmax(axis=1)}
    shown |= {f"{name}_mattered": drawn.mattered[picks]} if drawn else {}
    if plan.budgets.transforms:  # The page is drawn without the user's code.
        moved = tf.constant(points[0]), spool.read(found.transform, rows)
        shown[f"{name}_moved"] = warp.transformed(*moved, plan.budgets).numpy()
    scores = np.nan_to_num(scores, posinf=0, neginf=0)
    is_soft = scores.min() >= 0 and np.allclose(scores.sum(axis=2), 1, atol=0.02)
    plain = (scores if is_soft else special.softmax(scores, 2)).max(2)
    by_threshold = pool.model.confidence
    shown[f"{name}_confidence"] = by_threshold(scores) if by_threshold else plain
    return shown
