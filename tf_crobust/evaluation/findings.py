"""Join the chunks of an evaluation into its figures. Witnesses go to disk as they come."""

import math
from collections import Counter
from typing import Any

import numpy as np
from scipy import special

from tf_crobust.attacks.pool import Arrays, Pool
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.bounds.proofs import Proofs
from tf_crobust.bounds.search import Attempt, Outcome
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import diagnostics, withholding
from tf_crobust.evaluation.chunk import Chunk
from tf_crobust.evaluation.scope import Scope
from tf_crobust.store import spool

_EXHIBITS = 8
_SUMMED = ("attacked", "broken", "forward", "gradient", "seconds")
# Attacks share what they learn within a chunk, which holds a whole test set of small images.
_SMALL_IMAGE, _SMALL_CHUNK_PIXELS, _LARGE_CHUNK_PIXELS = 1 << 12, 1 << 25, 1 << 22


def chunks(shape: tuple[int, ...]) -> list[slice]:
    """Even parts of examples of shape [N, H, W, C], each small enough for memory."""
    pixels = math.prod(shape[1:])
    most = (_SMALL_CHUNK_PIXELS if pixels <= _SMALL_IMAGE else _LARGE_CHUNK_PIXELS) // pixels
    size = math.ceil(shape[0] / math.ceil(shape[0] / max(8, most)))
    return [slice(start, start + size) for start in range(0, shape[0], size)]


class Findings:
    """Everything in the results that attacks and proofs decide."""

    def __init__(self, scope: Scope, pool: Pool, images: np.ndarray, labels: np.ndarray) -> None:
        self._scope, self._pool, self._images, self._labels = scope, pool, images, labels
        self._verdicts: list[Arrays] = []
        self._details: list[Arrays] = []
        self._unsearched: list[Arrays] = []
        self._witnesses = {
            name: [
                spool.Spool((), np.int64),
                *(spool.Spool(s, np.float32) for s in [(3,), images.shape[1:]]),
            ]
            for name in scope.witness_sets
        }
        self._stages: dict[Any, dict[str, Any]] = {}
        self._attempts: dict[str, list[Attempt]] = {}
        self._outside: Counter[str] = Counter()
        self._weakness: Arrays = {}
        self._masking: str | None = None
        self._proof_seconds = 0.0

    def add(self, chunk: Chunk) -> None:
        """Takes what a chunk found, so that the chunk can be let go."""
        self._verdicts.append(chunk.verdicts)
        self._details.append(chunk.details)
        self._unsearched.append(chunk.unsearched)
        for name, found in chunk.witnesses.items():
            placed = found._replace(example=found.example + chunk.runner.first)
            for store, rows in zip(self._witnesses[name], placed, strict=True):
                store.append(rows)
        for record in (stage.record for _, stage in chunk.runner.done if len(stage.examples)):
            total = self._stages.setdefault((record["name"], record.get("curve")), record)
            if total is not record:
                total |= {name: round(total[name] + record[name], 2) for name in _SUMMED}
        for name, attempts in chunk.proofs.attempts.items() if chunk.proofs else ():
            self._attempts.setdefault(name, []).extend(attempts)
        self._outside.update(chunk.outside)
        self._weakness |= chunk.weakness
        self._masking = self._masking or chunk.masking
        self._proof_seconds += chunk.proof_seconds

    def fields(self) -> dict[str, Any]:
        """The fields of `Results` that follow from all the chunks."""
        scope, threats, every = self._scope, self._scope.threat.threats, _joined(self._verdicts)
        names = ["clean", *scope.named]
        withheld = withholding.withheld(_joined(self._unsearched), every)
        columns = (*names, *(f"robust_{t}" for t in scope.searched))
        verdicts = {name: every[name] for name in columns if name not in withheld}
        witnesses = {
            name: Witnesses(*(s.array() for s in parts)) for name, parts in self._witnesses.items()
        }
        broken = {name: found.example for name, found in witnesses.items()}
        proofs = Proofs(self._attempts) if self._attempts else None
        verdicts |= {
            f"certified_{t}": proved for t, proved in (proofs.proved if proofs else {}).items()
        }

        def shares(kind: str) -> dict[str, float | None]:
            known = {t: verdicts.get(f"{kind}_{t}") for t in threats}
            return {t: None if part is None else float(part.mean()) for t, part in known.items()}

        accuracy = {name: float(verdicts[name].mean()) for name in names if name in verdicts}
        stages = [*self._stages.values()]
        outside = {name: count for name, count in self._outside.items() if name not in withheld}
        return {
            "accuracy": {name: accuracy.get(name) for name in names},
            "withheld": withheld,
            "robust_accuracy": shares("robust"),
            "certified_accuracy": shares("certified"),
            "verdicts": {"label": self._labels, **verdicts},
            "details": _joined(self._details),
            "witnesses": witnesses,
            "witness_sets": scope.witness_sets,
            "curves": {
                curve: scope.curve(curve, verdicts, broken) for curve in scope.drawn(withheld)
            },
            "stages": stages,
            "proofs": proofs,
            "proving": proofs and self._proving(proofs, every),
            "exhibits": self._exhibits(witnesses) | self._weakness,
            "warnings": [
                *withholding.warnings_of(withheld),
                *diagnostics.of_clean_pass(self._pool, self._labels, accuracy["clean"]),
                *filter(None, [self._masking]),
                *diagnostics.of_square(accuracy, stages, len(self._labels)),
                *diagnostics.of_outside(outside),
                *diagnostics.of_non_finite(self._pool.passes.non_finite),
            ],
        }

    def _proving(self, proofs: Proofs, verdicts: Arrays) -> dict[str, Any]:
        """What the proofs cost, and for each search what stopped the unknown examples."""
        for threat, proved in proofs.proved.items():
            if (both := proved & ~verdicts[f"robust_{threat}"]).any():
                raise RuntimeError(
                    f"Example {both.argmax()} is both proved and broken under {threat}. That is a "
                    "fault in tf_crobust: publish no proof of this model, and please report it."
                )
        stops = (Outcome.FAILS_AT_A_TRANSFORM, Outcome.OUT_OF_CELLS)
        return {
            "cells": int(sum(cells.sum() for cells in proofs.cells.values())),
            "seconds": round(self._proof_seconds, 1),
            "unknown": {
                threat: {
                    s.name.lower(): int((ends[verdicts[f"robust_{threat}"]] == s).sum())
                    for s in stops
                }
                for threat, ends in proofs.outcomes.items()
            },
        }

    def _exhibits(self, witnesses: dict[str, Witnesses]) -> Arrays:
        """For the first witnesses of each set: the clean image, the class, and both confidences."""
        shown = {}
        for name, found in witnesses.items():
            if len(found.example) and self._scope.witness_sets[name]["percent"] == 100:
                examples = found.example[:_EXHIBITS]
                clean, labels = as_unit(spool.read(self._images, examples)), self._labels[examples]
                points = clean, spool.read(found.image, slice(_EXHIBITS))
                scores = np.stack([self._pool.decide(part, labels)[0] for part in points], axis=1)
                shown[f"{name}_clean"], shown[f"{name}_predicted"] = (
                    clean,
                    scores[:, 1].argmax(axis=1),
                )
                scores = np.nan_to_num(scores, posinf=0, neginf=0)
                is_soft = scores.min() >= 0 and np.allclose(scores.sum(axis=2), 1, atol=0.02)
                shown[f"{name}_confidence"] = (
                    scores if is_soft else special.softmax(scores, 2)
                ).max(2)
        return shown


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
