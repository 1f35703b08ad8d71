"""Make an adversarial image for every image of a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.evaluation.measurement import examine
from tf_crobust.evaluation.run import job_of
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.report import Results
from tf_crobust.runtime import hardware
from tf_crobust.threat import ThreatModel


@dataclasses.dataclass(frozen=True, eq=False)
class Attacked:
    """What `attack` found, with a row for every image.

    Args:
        images: float32 [N, H, W, C] from 0 to 1. Each is a break, or else the point that came
            nearest to one. An image that the model already gets wrong is left as it is, and so is
            one that `errors` does not count.
        transforms: [N, P], how each image was moved before its noise was added.
        broken: whether the model is wrong on each.
        labels: those that were given, or else the model's answers on the clean images.
        results: the figures and the warnings, as from `evaluate`.
    """

    images: np.ndarray = dataclasses.field(repr=False)
    transforms: np.ndarray = dataclasses.field(repr=False)
    broken: np.ndarray = dataclasses.field(repr=False)
    labels: np.ndarray = dataclasses.field(repr=False)
    results: Results


def attack(
    model: Any,
    images: Any,
    labels: Any = None,
    threat: ThreatModel | str | None = None,
    attacks: Sequence[Any] = ("standard",),
    *,
    threats: Sequence[str] = ("composition",),
    surrogate: Any = None,
    **options: Any,
) -> Attacked:
    """Finds an adversarial image for each image. It takes the same models and data as `evaluate`.

        found = attack(model, images, labels, threat)
        found.images[found.broken]

    Args:
        labels: without them, a break is any change of the model's own answer.
        threats: what `standard` may do. Give `["linf"]` for noise alone, or `["rt"]` for none.
        **options: those of `evaluate`.
    """
    job = job_of(model, images, labels, threat, attacks, surrogate, {**options, "threats": threats})
    with hardware.full_precision():
        measurement = examine(job, tf.distribute.get_strategy())
        best = Strongest(measurement.job.images, len(job.threat.space.names))
        found = measurement.run(strongest=best)
    broken = ~found.verdicts["clean"]
    for witnesses in found.witnesses.values():
        best.offer(witnesses, np.inf)
        broken[witnesses.example] = True
    labels, rows = measurement.classifier.given_labels, measurement.job.places
    if rows is None:
        return Attacked(best.images, best.transforms, broken, labels, found)
    whole = Strongest(job.images, len(job.threat.space.names))
    whole.offer(Witnesses(rows, best.transforms, best.images), 0.0)
    is_broken = np.isin(np.arange(len(labels)), rows[broken])
    return Attacked(whole.images, whole.transforms, is_broken, labels, found)
