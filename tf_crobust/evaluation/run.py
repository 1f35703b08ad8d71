"""Evaluate a model on examples that are in hand."""

import logging
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.config import AttackConfig, DataConfig, ModelConfig
from tf_crobust.data import held
from tf_crobust.errors import UserError
from tf_crobust.evaluation.folder import EVALUATION, measure_in
from tf_crobust.evaluation.inputs import Choice, data_config, job_on
from tf_crobust.evaluation.job import Job
from tf_crobust.evaluation.measurement import examine
from tf_crobust.models.identity import ROLES
from tf_crobust.models.loading import load
from tf_crobust.proofs.record import Proofs
from tf_crobust.report import Results
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records
from tf_crobust.store.jobs import refuse_differing_workers
from tf_crobust.threat import THREATS, ThreatModel

log = logging.getLogger(__name__)


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    threat: ThreatModel | str | None = None,
    attacks: Sequence[Any] = ("standard",),
    *,
    surrogate: Any = None,
    output_dir: files.PathLike | None = None,
    strategy: tf.distribute.Strategy | None = None,
    **options: Any,
) -> Results:
    """Attacks a model.

        evaluate("run/saved_model", images, labels, threat, ["pgd", "rt"]).accuracy["rt"]

    Args:
        model: a Keras model, a `torch.nn.Module`, a function from a batch of images to class
            scores, or anything that `--model` takes: a SavedModel, a `.keras`, `.h5` or `.onnx`
            file, a run's folder, a shipped model's name, or `module:function`.
        images: an array or a tensor, with pixels from 0 to 1 or to 255; a folder's path, or
            anything else that `--dataset` takes; a `tf.data.Dataset`; a Keras `PyDataset`; or a
            PyTorch `DataLoader` or `Dataset`.
        labels: class numbers, unless the data set holds them. Without any, the model's own answers
            stand in for them, and the figures are its stability and not its accuracy.
        attacks: names, or `Attack` objects.
        threat: by default that of the run that made the model. "camera" is that preset.
        surrogate: another model, whose gradients the attacks also try.
        output_dir: where to write the results, and to resume.
        **options: any field of `AttackConfig` or `ModelConfig`, such as `certify=True`; a field
            of `DataConfig`, such as `image_size`; or `class_names`, `num_examples` and the other
            arguments by which `evaluate_dataset` chooses examples.
    """
    job = job_of(model, images, labels, threat, attacks, surrogate, options)
    return run_job(job, output_dir, strategy)


def job_of(
    model: Any,
    images: Any,
    labels: Any,
    threat: ThreatModel | str | None,
    attacks: Sequence[Any],
    surrogate: Any,
    options: dict[str, Any],
) -> Job:
    """The job that the arguments of `evaluate` describe."""
    model_config = ModelConfig.taken_from(options)
    choice = Choice(**{name: options.pop(name) for name in Choice._fields if name in options})
    data = {name: options.pop(name) for name in DataConfig.__dataclass_fields__ if name in options}
    config = AttackConfig(attacks, **options)  # type: ignore[arg-type]
    loaded = load(model, model_config.signature, model_config.output_key)
    if isinstance(labels, ThreatModel | str) and threat is None:
        labels, threat = None, labels
    if threat is None and loaded.run_setting("threat"):
        threat = records.build(ThreatModel, loaded.run_setting("threat"))
    if not isinstance(threat, ThreatModel | str):
        raise UserError(f"threat must be a ThreatModel; got {threat!r}.")
    source = data_config(loaded, data | {"dataset": held.dataset_of(images, labels)})

    def threat_for(shape: Sequence[int]) -> ThreatModel:
        return ThreatModel.preset(threat, shape) if isinstance(threat, str) else threat

    return job_on(loaded, source, threat_for, config, model_config, surrogate, choice)


def certify(
    model: Any,
    images: Any,
    labels: Any = None,
    threat: ThreatModel | str | None = None,
    threats: Sequence[str] = THREATS,
    cells: int = AttackConfig.cells,
    **options: Any,
) -> Proofs:
    """Proves examples robust over the whole continuum of transforms. No attack runs.

        certify("runs/certified", images, labels, threat).proved["composition"].mean()

    Args:
        model: anything that `evaluate` takes, if its graph can be traced.
        cells: the most cells that one example may cost.
        **options: `output_dir`, to store the proofs and to resume, or another of `evaluate`'s.
            With `errors`, the proofs are of the images that count, in their order.
    """
    found = evaluate(
        model,
        images,
        labels,
        threat,
        ["none"],
        threats=threats,
        certify=True,
        cells=cells,
        **options,
    )
    assert found.proofs is not None
    return found.proofs


def run_job(
    job: Job, output_dir: files.PathLike | None, strategy: tf.distribute.Strategy | None
) -> Results:
    """Measures, in a folder if one is given."""
    strategy = strategy or tf.distribute.get_strategy()
    with hardware.full_precision():
        measurement = examine(job, strategy)
        refuse_differing_workers(strategy, EVALUATION, _known_by(measurement.identity))
        if hardware.is_multi_worker(strategy) and not output_dir:
            log.warning("Workers share their work through --output_dir, so each does all of it.")
        found = measure_in(output_dir, measurement) if output_dir else measurement.run()
        # A worker that left now would look to the others like a failure.
        hardware.barrier(strategy)
        return found


def _known_by(identity: dict[str, Any]) -> dict[str, Any]:
    """A folder compares its model apart, but workers must have the very same."""
    prints = identity["fingerprints"]
    # The name of a loop in a graph is arbitrary.
    exact = [
        prints[f"{role}_{part}"]
        for role in ROLES
        for part in ("fingerprint", "graph")
        if not str(prints[f"{role}_{part}"]).startswith("with-loops")
    ]
    return {**identity, "model": exact}
