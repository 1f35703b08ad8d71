"""Narrow an evaluation to the mistakes that count, and to the images on which they can happen."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.given import Given
from tf_crobust.criterion import Criterion
from tf_crobust.errors import UserError
from tf_crobust.evaluation.job import Job
from tf_crobust.findings import Finding, note
from tf_crobust.models.classifier import Classifier
from tf_crobust.store import spool


def narrowed(
    job: Job, classifier: Classifier, attacks: dict[str, PooledAttack]
) -> tuple[Job, dict[str, PooledAttack]]:
    """Gives the classifier its criterion. It was examined on all classes, which shows far more."""
    count = classifier.num_classes - classifier.config.background_class
    criterion = Criterion.of(job.config.errors, (job.classes.names or [])[:count] or count)
    # By number, the record is the same however the classes were spelt.
    config = dataclasses.replace(job.config, errors=criterion.texts())
    rows, given = classifier.count_only(criterion), len(job.images)
    if not len(rows):
        raise UserError(f"None of the {given} examples is of a class that --errors counts.")
    findings = [*job.findings, *_of_other_classes(classifier)] if job.labels is not None else None
    job = dataclasses.replace(job, config=config, findings=findings or job.findings)
    if len(rows) == given:
        return job, attacks
    indices = np.take((job.data or {}).get("indices", range(given)), rows).tolist()
    data = job.data and job.data | {"indices": indices}
    images, labels = spool.take(job.images, rows), None if job.labels is None else job.labels[rows]
    return dataclasses.replace(job, images=images, labels=labels, data=data, places=rows), {
        name: each.take(rows) if isinstance(each, Given) and len(each.images) == given else each
        for name, each in attacks.items()
    }


def _of_other_classes(classifier: Classifier) -> Iterator[Finding]:
    """A model can buy a high figure with false alarms, which no figure would then show."""
    if not classifier.criterion.mistakes:
        return
    images, labels = classifier.fit_sample
    if (is_other := ~classifier.criterion.counts(labels)).any():
        right = classifier.logits_of(images[is_other]).argmax(axis=1) == labels[is_other]
        yield note(
            "other_classes",
            "The figures say nothing of the classes that do not count. Of a sample of their clean "
            f"images, the model is right on {right.sum()} of {len(right)}.",
        )
    elif len(np.unique(labels)) == 1:
        text = "All the examples are of one class, on which a constant model would look robust."
        yield Finding("one_class", text)
