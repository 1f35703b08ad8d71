"""Check an evaluation again, from the model, the data and the threat model alone."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crobust import user_code
from tf_crobust.attacks import membership
from tf_crobust.attacks.pool import Pool, slots_for
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.config import DataConfig, ModelConfig
from tf_crobust.data.arrays import as_unit, clean_examples
from tf_crobust.data.sources import open_split
from tf_crobust.errors import UserError
from tf_crobust.evaluation import certification, figures_check
from tf_crobust.models import identity
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.results import RECORD, Results
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records, spool
from tf_crobust.threat import ThreatModel

# Another batch size or device rounds otherwise, by about this share of the largest score.
_ROUNDING = 1e-5
_RANDOM_DRAWS = 256


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if nothing is amiss.

    Args:
        witnesses: how many were checked.
        problems: a sentence for each thing that does not hold.
        unchecked: a sentence for each part of the results that nothing stored can confirm.
        proofs: how many were checked.
    """

    witnesses: int
    problems: list[str]
    unchecked: list[str] = dataclasses.field(default_factory=list)
    proofs: int = 0

    def __bool__(self) -> bool:
        return not self.problems


def verify(
    results_dir: files.PathLike | Results,
    model: Any = None,
    images: Any = None,
    labels: Any = None,
    dataset: str | None = None,
) -> Verification:
    """Checks each witness and each proof, and that the figures are those that they give.

        assert verify("runs/all/results")

    Args:
        results_dir: an evaluation's folder, or the results themselves.
        model: if it has moved, was never a file, or is built by a function of yours.
        images: with `labels`, if the evaluation was of arrays.
        dataset: if the data set has moved.
    """
    if isinstance(results_dir, Results):
        return _verify(results_dir, model, images, labels, dataset)
    found = Results.load(results_dir)
    with records.naming_damage(files.join(results_dir, RECORD)):
        return _verify(found, model, images, labels, dataset)


def _verify(
    found: Results, model: Any, images: Any, labels: Any, dataset: str | None
) -> Verification:
    settings = found.settings
    if model is None and not settings["model"]:
        raise UserError("These results do not say where the model is: give --model.")
    if model is None and user_code.NAME.fullmatch(settings["model"]):
        raise UserError(
            f"The model was built by {settings['model']}, and code that a stored record names is "
            "never run. If you trust it, name it again with --model."
        )
    if images is None:
        images, labels = read_examples(found, dataset)
    images, labels = clean_examples(images, labels)
    if files.fingerprint(images, labels) != found.fingerprints["examples_fingerprint"]:
        raise UserError("These are not the examples that were evaluated: check --dataset.")
    config = records.pick(ModelConfig, settings)
    loaded = load(
        settings["model"] if model is None else model,
        config.signature,
        settings["certify"],
        config.output_key,
    )
    with hardware.full_precision():
        classifier = Classifier(loaded, config, images, labels, settings["batch_size"])
        if _is_another_model(found, classifier):
            raise UserError(f"{loaded.name} is not the model that was evaluated: check --model.")
        pool = Pool(classifier.judge(), slots_for(settings["batch_size"], images.shape))
        problems = list(figures_check.problems_of_settings(found, labels))
        problems = problems or list(_problems(found, pool, images, labels))
        if found.proofs and not problems:
            problems += certification.faults_of_proofs(
                found.proofs, classifier, images, labels, found.threat
            )
    proofs = (
        sum(int(found.proofs.proved[name].sum()) for name in found.proofs.attempts)
        if found.proofs
        else 0
    )
    count = sum(len(part.example) for part in found.witnesses.values())
    return Verification(count, problems, list(_unchecked(found, classifier)), proofs)


def _is_another_model(found: Results, classifier: Classifier) -> bool:
    """One model may come as another kind of file, and then its witnesses alone must speak."""
    kind = str(found.fingerprints["model_fingerprint"]).split(":")[0]
    if kind == "outputs" or not classifier.fingerprint.startswith(kind):
        return False
    return (
        identity.same_model(found.fingerprints, classifier.fingerprints("model"), "model") is False
    )


def _unchecked(found: Results, classifier: Classifier) -> Iterator[str]:
    yield "the account of the work: passes, stages, details, proving, seconds, warnings, training."
    if classifier.randomised:
        yield "the clean verdicts, as the model is randomised."
    if not found.fingerprints["search_fingerprint"]:
        yield "that the attacks used the whole budgets and effort, which have no fingerprint."


def read_examples(found: Results, dataset: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels that the results are of, from `dataset` if they have moved."""
    data = found.settings["data"] or {"source": {}, "split": "test", "held_out": None}
    fields = {**data["source"], **({"dataset": dataset} if dataset else {})}
    if not fields:
        raise UserError("These results do not say where the examples are: give --dataset.")
    config = records.build(DataConfig, fields)
    source = open_split(config, data["split"], found.class_names, found.threat.fill)
    if data.get("indices") is not None:
        return source.chosen(data["split"], np.array(data["indices"]), data["held_out"])
    return source.first(data["split"], found.num_examples, data["held_out"])


def _problems(found: Results, pool: Pool, images: np.ndarray, labels: np.ndarray) -> Iterator[str]:
    clean = found.verdicts["clean"]
    if not pool.model.randomised:
        margin = _relative_margin(pool, images, labels)
        yield from _listed(
            "clean", "have another verdict", np.where(clean, margin, -margin) > _ROUNDING
        )
    inside = {}
    for name, part in found.witnesses.items():
        if not _well_formed(part, images):
            yield f"{name}: the arrays do not fit these examples."
            return
        terms = found.witness_sets[name]
        inside[name] = allowed = membership.within(part, images, found.threat)
        if (budgets := records.build(ThreatModel, terms["budgets"])) != found.threat:
            allowed = membership.within(part, images, budgets)
        threat = terms["threat"]
        yield from _listed(name, f"lie outside the {threat} threat", ~allowed[threat], part)
        yield from _listed(name, "are classified correctly", ~_fool(pool, part, labels), part)
    yield from figures_check.problems_of_figures(found, images, inside)


def _well_formed(part: Witnesses, images: np.ndarray) -> bool:
    count = len(part.example)
    shapes = [(count,), (count, 3), (count, *images.shape[1:])]
    return (
        [array.shape for array in part] == shapes
        and part.example.dtype.kind in "iu"
        and bool(((part.example >= 0) & (part.example < len(images))).all())
    )


def _relative_margin(pool: Pool, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    margins = np.zeros(len(labels))
    for block in spool.slices(images):
        points = as_unit(spool.read(images, block)).astype(np.float32)
        scores, margin = pool.decide(points, labels[block])
        sizes = np.where(np.abs(scores) < 1e29, np.abs(scores), 0)
        margins[block] = margin / np.maximum(sizes.max(axis=1), 1e-30)
    return margins


def _fool(pool: Pool, part: Witnesses, labels: np.ndarray) -> np.ndarray:
    """A randomised model needs to err on a witness in only one of many draws."""
    fooled = np.zeros(len(part.example), bool)
    for _ in range(_RANDOM_DRAWS if pool.model.randomised else 1):
        if not fooled.all():
            fooled |= _relative_margin(pool, part.image, labels[part.example]) >= -_ROUNDING
    return fooled


def _listed(
    name: str, fault: str, faulty: np.ndarray, part: Witnesses | None = None
) -> Iterator[str]:
    examples = np.flatnonzero(faulty) if part is None else part.example[faulty]
    if len(examples):
        kind = "example(s)" if part is None else "witness(es)"
        yield f"{name}: {len(examples)} {kind} {fault}, such as example {examples[0]}."
