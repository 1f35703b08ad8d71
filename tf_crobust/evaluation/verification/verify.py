"""Check an evaluation again, from the model, the data and the threat model alone."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Pool, slots_for
from tf_crobust.config import ModelConfig
from tf_crobust.data import held
from tf_crobust.data.arrays import as_unit
from tf_crobust.errors import UserError
from tf_crobust.evaluation.verification import draws, recorded
from tf_crobust.evaluation.verification import figures as figures_check
from tf_crobust.evidence import membership
from tf_crobust.evidence.curves import Measured
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.models import identity
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.proofs import certification
from tf_crobust.proofs.rounding import Slack
from tf_crobust.results import RECORD, Results
from tf_crobust.results.arrays import MisfitError
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records, spool
from tf_crobust.threat import NORMS, ThreatModel, Transform
from tf_crobust.warp_checks import check_transforms

# Another batch size or device rounds otherwise, by about this share of the largest score.
_ROUNDING = 1e-5
# Another library, or another kind of file, may differ by this share.
_OTHER_FILE_ROUNDING = 1e-3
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
    transforms: Sequence[Any] = (),
) -> Verification:
    """Checks each witness and each proof, and that the figures are those that they give.

        assert verify("runs/all/results")

    Args:
        results_dir: an evaluation's folder, or the results themselves.
        model: if it has moved, was never a file, or is a program, such as a SavedModel.
        images: with any `labels`, as they were given, if the evaluation was of arrays or a loader.
        dataset: if the data set has moved.
        transforms: the threat's transforms of your own, since a record's code is never run.
    """
    try:
        if isinstance(results_dir, Results):
            results_dir.check_arrays()
            return _verify(results_dir, model, images, labels, dataset, transforms)
        found = Results.load(results_dir)
    except MisfitError as error:
        return Verification(0, [str(error)])
    with records.naming_damage(files.join(results_dir, RECORD)):
        checked = _verify(found, model, images, labels, dataset, transforms)
        record = records.read(files.join(results_dir, RECORD))
        edited = [
            name
            for name, due in (found.derived() if checked else {}).items()
            if not _is_near(record.get(name, due), due)
        ]
    if checked:
        checked.problems.extend(f"{name}: they are not those of the verdicts." for name in edited)
    return checked


def _is_near(stored: Any, due: Any) -> bool:
    first, second = (
        json.loads(json.dumps(side), parse_float=lambda text: round(float(text), 6))
        for side in (stored, due)
    )
    return bool(first == second)


def _verify(
    found: Results, model: Any, images: Any, labels: Any, dataset: str | None, transforms: Any
) -> Verification:
    settings, threat = found.settings, recorded.threat_of(found, transforms)
    config = records.pick(ModelConfig, settings)
    loaded = (
        recorded.read_model(found)
        if model is None
        else load(model, config.signature, config.output_key)
    )
    if images is None:
        images, labels = recorded.read_examples(found, dataset)
    else:
        images, labels = recorded.given_examples(found, held.dataset_of(images, labels), config)
    criterion = found.criterion
    if criterion.mistakes and len(images) > found.num_examples:  # All that were given.
        rows = found.details.get("given_index", np.zeros(0, int)).clip(0, len(images) - 1)
        rows = rows if labels is None else np.flatnonzero(criterion.counts(labels))
        images, labels = spool.take(images, rows), None if labels is None else labels[rows]
    if identity.examples_fingerprint(images, labels) != found.fingerprints["examples_fingerprint"]:
        raise UserError("These are not the examples that were evaluated: check --dataset.")
    if labels is None:  # The clean verdicts then show that they are the model's answers.
        labels = found.verdicts["label"]
    proves_warps = bool(found.proofs and set(found.proofs.attempts) - set(NORMS))
    check_transforms(threat, as_unit(spool.read(images, slice(8))), proves_warps)
    with hardware.full_precision():
        classifier = Classifier(loaded, config, images, labels, settings["batch_size"])
        if len(classifier.count_only(criterion)) < len(labels):
            return Verification(0, ["errors: some examples are of classes that do not count."])
        if (is_same := _is_same_model(found, classifier)) is False:
            raise UserError(f"{loaded.name} is not the model that was evaluated: check --model.")
        pool = Pool(classifier.judge(), slots_for(settings["batch_size"], images.shape))
        problems = list(figures_check.problems_of_settings(found, labels))
        problems = problems or list(_problems(found, threat, pool, images, labels))
        if not (is_same or problems):
            problems += _other_margins(found, pool, images, labels)
        if found.random and not problems:
            rounding = _ROUNDING if is_same else _OTHER_FILE_ROUNDING
            margins = functools.partial(_relative_margin, pool)
            problems += draws.problems(found, threat, pool, images, margins, rounding)
        if found.proofs and not problems:
            problems += certification.faults_of_proofs(
                found.proofs, classifier, images, labels, threat
            )
    proofs = (
        sum(int(found.proofs.proved[name].sum()) for name in found.proofs.attempts)
        if found.proofs
        else 0
    )
    count = sum(len(part.example) for part in found.witnesses.values())
    unchecked = [*_unchecked(found, classifier, is_same), *_trusted(found, threat, proves_warps)]
    return Verification(count, problems, unchecked, proofs)


def _is_same_model(found: Results, classifier: Classifier) -> bool | None:
    """None if the fingerprints cannot tell, as when the model comes as another kind of file."""
    kind = str(found.fingerprints["model_fingerprint"]).split(":")[0]
    is_same = identity.same_model(found.fingerprints, classifier.fingerprints("model"), "model")
    # A function's fingerprint holds rounded outputs, which other hardware may round otherwise.
    can_differ = kind == "outputs" or not classifier.fingerprint.startswith(f"{kind}:")
    return None if can_differ and not is_same else is_same


def _unchecked(found: Results, classifier: Classifier, is_same: bool | None) -> Iterator[str]:
    if found.proofs and found.proofs.slack == Slack.FIXED:
        yield "that the proofs hold under the worst rounding of float32, as they allow for less."
    yield (
        "the account of the work: passes, stages, details, proving, seconds, warnings, training, "
        "and which change costs most."
    )
    if classifier.randomised:
        yield "the clean verdicts and the random draws, as the model is randomised."
    if not is_same:
        compared = "margins" if found.details and not classifier.randomised else "verdicts"
        yield (
            "that this is the very model that was evaluated, as its fingerprint cannot show that. "
            f"It gives the stored {compared} on the examples and the witnesses."
        )
    if not found.fingerprints["search_fingerprint"]:
        yield "that the attacks used the whole budgets and effort, which have no fingerprint."


def _trusted(found: Results, threat: ThreatModel, proves_warps: bool) -> Iterator[str]:
    for family in threat.transforms:
        if type(family).reference is Transform.reference:
            yield f"that the apply of {family.name} is right, as it has no reference method."
        if proves_warps:
            yield f"that the ranges of {family.name} hold everywhere; they do at random points."
    if threat != found.threat:
        yield "that the attacks ran on this very code of your transforms, which has changed."


def _other_margins(
    found: Results, pool: Pool, images: np.ndarray, labels: np.ndarray
) -> Iterator[str]:
    """Whether the model gives the stored margins, on the clean images and on the witnesses."""
    if not found.details or pool.model.randomised:
        return
    margin, size = _margins(pool, images, labels)
    tolerance = _OTHER_FILE_ROUNDING * np.median(size)
    fault = "have another margin than the stored one, so this is another model"
    differs = ~np.isclose(margin, found.details["clean_margin"], _OTHER_FILE_ROUNDING, tolerance)
    yield from _listed("model", fault, differs)
    if found.settings["pixel_levels"]:  # The stored margin may then be that of a rounded copy.
        return
    met = [
        (w.example, _margins(pool, w.image, labels[w.example])[0]) for w in found.witnesses.values()
    ]
    differs = np.zeros(len(labels), bool)
    for threat in found.searched:
        stored = found.details[f"{threat}_margin"]
        unmatched = found.verdicts["clean"] & ~found.verdicts[f"robust_{threat}"]
        for examples, margin in met:
            is_stored = np.isclose(margin, stored[examples], _OTHER_FILE_ROUNDING, tolerance)
            unmatched[examples[is_stored]] = False
        differs |= unmatched
    yield from _listed(
        "model", "have no witness with the stored margin, so this is another model", differs
    )


def _problems(
    found: Results, budgets: ThreatModel, pool: Pool, images: np.ndarray, labels: np.ndarray
) -> Iterator[str]:
    clean = found.verdicts["clean"]
    if not pool.model.randomised:
        margin = _relative_margin(pool, images, labels)
        yield from _listed(
            "clean", "have another verdict", np.where(clean, margin, -margin) > _ROUNDING
        )
    plan, limits = figures_check.plan_of(found, budgets)
    sets = {}
    for name, part in found.witnesses.items():
        if part.image.shape[1:] != images.shape[1:]:
            yield f"{name}: the arrays do not fit these examples."
            return
        terms = limits[name]
        sets[name] = Measured.of(part, images, budgets)
        allowed = membership.by_sizes(sets[name].sizes, budgets.epsilon)
        if terms.budgets != budgets:
            allowed = membership.within(part, images, terms.budgets)
        fault = f"lie outside the {budgets.key(terms.threat)} threat"
        yield from _listed(name, fault, ~allowed[terms.threat], part)
        yield from _listed(name, "are classified correctly", ~_fool(pool, part, labels), part)
    yield from figures_check.problems_of_figures(found, plan, images, sets)


def _margins(pool: Pool, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[2, N]: each image's margin, and the size of its largest score."""
    found = np.zeros((2, len(labels)))
    for block in spool.slices(images):
        points = as_unit(spool.read(images, block)).astype(np.float32)
        scores, margin = pool.decide(points, labels[block])
        sizes = np.where(np.abs(scores) < 1e29, np.abs(scores), 0)
        found[:, block] = margin, np.maximum(sizes.max(axis=1), 1e-30)
    return found


def _relative_margin(pool: Pool, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.divide(*_margins(pool, images, labels))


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
