"""One evaluation, from a model and examples to results. It knows nothing of files."""

import dataclasses
import datetime
import functools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import __version__
from tf_crobust.attacks import registry
from tf_crobust.attacks.engine.pool import Pool, slots_for
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.attacks.standard import cost_of_standard
from tf_crobust.config import ATTACK_VERSION
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import certification, counting, diagnostics, guidance, random_draws
from tf_crobust.evaluation.job import Job, of_training_images, refuse_misfits, refuse_other_shapes
from tf_crobust.evaluation.merge import merge
from tf_crobust.evaluation.part import Part, Proving, measure
from tf_crobust.evaluation.plan import EvaluationPlan, slices
from tf_crobust.evaluation.sharing import do_own_share
from tf_crobust.models import identity, surrogates
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.examination import examined
from tf_crobust.models.protocol import Passes
from tf_crobust.proofs.certification import prover_for
from tf_crobust.report import Results
from tf_crobust.results import search
from tf_crobust.runtime import hardware
from tf_crobust.runtime.progress import announce, duration
from tf_crobust.store import spool
from tf_crobust.store.journal import Journal
from tf_crobust.threat import Threat

log = logging.getLogger(__name__)

# A job is timed if so many pixels may pass through the model, and announced if it is this long.
_TIMED_PIXELS, _LONG_SECONDS = 1 << 28, 120


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A job whose model has been examined, and found fit for it.

    Args:
        identity: the `settings` and `fingerprints` by which the job is known again.
    """

    job: Job
    strategy: tf.distribute.Strategy
    classifier: Classifier
    surrogate: Classifier | None
    attacks: dict[str, PooledAttack]
    prove: Proving | None
    identity: dict[str, Any]
    began: float

    def run(self, journal: Journal | None = None, strongest: Strongest | None = None) -> Results:
        """Measures the examples, part by part."""
        job, config, plan = self.job, self.job.config, EvaluationPlan.of(self.identity["settings"])
        plan = dataclasses.replace(plan, budgets=job.threat)  # A record holds no user's code.
        pool = self._pool(plan)
        self._announce(pool, plan)
        parts = self._parts(plan, pool, journal, strongest)
        fields = merge(plan, parts, pool, job.images, self.classifier.labels, self._amounts.draws)
        if job.places is not None:
            fields["details"]["given_index"] = job.places
        fields["noticed"] = [
            *job.findings,
            *of_training_images(job),
            *diagnostics.of_levels(config.pixel_levels),
            *self.classifier.findings,
            *surrogates.findings_of(self.surrogate),
            *fields["noticed"],
        ]
        return Results(
            **fields,
            **self.identity,
            num_examples=len(job.images),
            passes={"forward": pool.passes.forward, "gradient": pool.passes.gradient},
            class_names=job.classes.names,
            training=job.model.training,
            versions={
                "tf_crobust": __version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
            },
            seconds=round(time.monotonic() - self.began, 1),
            date=datetime.date.today().isoformat(),
            command=job.command,
            search_precision="bfloat16" if pool.model.quick_logits else "float32",
        )

    @functools.cached_property
    def _amounts(self) -> random_draws.Amounts:
        return random_draws.Amounts.of(self.job.config, self.job.threat, self.job.images.shape)

    def _parts(
        self, plan: EvaluationPlan, pool: Pool, journal: Journal | None, strongest: Strongest | None
    ) -> Iterator[Part]:
        job, parts, find = self.job, slices(self.job.images.shape), None
        # Proofs that were asked for guide the attacks by themselves.
        if not self.prove and plan.standard - {Threat.NOISE} and job.threat.space.moves:
            find = guidance.failure_finder(self.classifier, job.threat)

        def runner_of(part: slice) -> Runner:
            images, labels = spool.read(job.images, part), self.classifier.labels[part]
            data = pool, images, labels, job.threat, job.config, part.start, journal
            return Runner(*data, hardware.is_chief(self.strategy), strongest=strongest)

        def measured(part: slice, is_told: bool = True) -> Part:
            if is_told and len(parts) > 1:
                log.info("Examples %d to %d, of %d", part.start + 1, part.stop, len(job.images))
            return measure(plan, runner_of(part), self.attacks, self._amounts, self.prove, find)

        def prove(part: slice, is_own: np.ndarray) -> None:
            assert self.prove
            runner = runner_of(part)
            is_correct = pool.judge(as_unit(runner.images), runner.labels)[0] < 0
            self.prove(runner, is_correct & is_own)

        if journal is None or not hardware.is_multi_worker(self.strategy):
            return map(measured, parts)
        before = pool.passes.counts()
        do_own_share(parts, self.prove and prove, measured, journal, self.strategy)
        pool.passes.add(*(before - pool.passes.counts()).tolist())  # The journal has them all.
        return (measured(part, is_told=False) for part in parts)

    def _pool(self, plan: EvaluationPlan) -> Pool:
        job, config = self.job, self.job.config
        is_native = hardware.resolve_precision(config.precision, self.strategy) == "bfloat16"
        quick = is_native and bool(plan.standard)
        model = model_for_attacks(self.classifier, job.threat, quick)
        surrogate = model_for_attacks(self.surrogate, job.threat) if self.surrogate else None
        size, passes = slots_for(config.batch_size, job.images.shape), self.classifier.passes
        return Pool(model, size, self.strategy, config.eot_samples, passes, surrogate)

    def _announce(self, pool: Pool, plan: EvaluationPlan) -> None:
        """Says how long a long job may take, from the time of one batch."""
        job, effort = self.job, self.job.config.effort
        each = cost_of_standard(plan.standard, effort, job.threat, job.images.shape[1:])
        each += sum(attack.cost(effort) for attack in self.attacks.values())
        passes = each * len(job.images) * pool.draws
        if passes * math.prod(job.images.shape[1:]) < _TIMED_PIXELS:
            return
        workers = min(hardware.place_among_workers(self.strategy)[1], len(slices(job.images.shape)))
        seconds = passes * pool.seconds_per_pass(job.images.shape[1:]) / workers
        if seconds >= _LONG_SECONDS and hardware.is_chief(self.strategy):
            announce(
                f"The attacks may take about {duration(seconds)} if most examples stand, and "
                "far less if most break."
            )


def examine(job: Job, strategy: tf.distribute.Strategy) -> Measurement:
    """Checks the model against the examples and the settings, before any long work."""
    began, (attacks, own) = time.monotonic(), registry.resolve(job.config)
    refuse_misfits(job)
    data = job.images, job.labels, job.classes, job.config.batch_size, Passes()
    classifier, prove = examined(job.model, job.model_config, *data, sample=job.sample), None
    sample = (job.images, classifier.labels, *data[3:])
    job, attacks = counting.narrowed(job, classifier, attacks)
    refuse_other_shapes(job, attacks)
    if job.config.certify:
        prover = prover_for(classifier)
        prove = functools.partial(certification.prove_examples, classifier, prover)
    surrogate = (
        surrogates.classifier_of(job.surrogate, classifier, *sample) if job.surrogate else None
    )
    named = [name for name in job.config.attacks if isinstance(name, str) and ":" not in name]
    settings = {
        "threat": job.threat.record(),
        **vars(job.config) | {"attacks": (*named, *own), "own_attacks": own},
        **dataclasses.asdict(classifier.config),
        "num_examples": len(job.images),
        "own_answers": job.labels is None,
        "model": job.model.path,
        "surrogate": job.surrogate and job.surrogate.path,
        "data": job.data,
    }
    fingerprints = {
        **classifier.fingerprints("model"),
        **dict.fromkeys(("surrogate_fingerprint", "surrogate_graph")),
        **(surrogate.fingerprints("surrogate") if surrogate else {}),
        "examples_fingerprint": identity.examples_fingerprint(job.images, job.labels),
        "search_fingerprint": search.fingerprint(settings, ATTACK_VERSION),
    }
    known_by = {"settings": settings, "fingerprints": fingerprints}
    return Measurement(job, strategy, classifier, surrogate, attacks, prove, known_by, began)
