"""Check an evaluation again, from the model, the data and the threat model alone."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crobust import files, hardware
from tf_crobust.attacks.engine import Engine
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.config import ATTACK_THREATS, DataConfig, ModelConfig
from tf_crobust.data.arrays import as_unit, clean_images, clean_labels
from tf_crobust.errors import UserError
from tf_crobust.evaluation import membership
from tf_crobust.evaluation.classifier import Classifier
from tf_crobust.evaluation.datasets import open_split
from tf_crobust.evaluation.loading import load
from tf_crobust.results import Results
from tf_crobust.threat import THREATS, ThreatModel

# Another batch size or device rounds otherwise, by about this share of the largest score.
_ROUNDING = 1e-5
_RANDOM_DRAWS, _BLOCK = 256, 1024


@dataclasses.dataclass(frozen=True)
class Verification:
    """How many witnesses were checked, and a sentence for each thing that does not hold."""

    witnesses: int
    problems: list[str]

    def __bool__(self) -> bool:
        return not self.problems


def verify(
    results_dir: files.PathLike,
    model: Any = None,
    images: Any = None,
    labels: Any = None,
    dataset: str | None = None,
) -> Verification:
    """Checks each witness, and that the figures are those that the witnesses give.

        assert verify("runs/all/results")

    Args:
        model: if it has moved, or was never a file.
        images: with `labels`, if the evaluation was of arrays.
        dataset: if the data set has moved.
    """
    found = Results.load(results_dir)
    settings = found.settings
    if model is None and not settings["model"]:
        raise UserError("These results do not say where the model is: give --model.")
    if images is None:
        images, labels = _read_examples(found, dataset)
    images = clean_images(images)
    labels = clean_labels(labels, len(images))
    if files.fingerprint(images, labels) != found.fingerprints["examples_fingerprint"]:
        raise UserError("These are not the examples that were evaluated: check --dataset.")
    config = ModelConfig(**{f.name: settings[f.name] for f in dataclasses.fields(ModelConfig)})
    loaded = load(settings["model"] if model is None else model, config.signature)
    with hardware.full_precision():
        classifier = Classifier(loaded, config, images, labels, settings["batch_size"])
        recorded = str(found.fingerprints["model_fingerprint"])
        same_kind = recorded.split(":")[0] == classifier.fingerprint.split(":")[0] != "outputs"
        if same_kind and recorded != classifier.fingerprint:
            raise UserError(f"{loaded.name} is not the model that was evaluated: check --model.")
        engine = Engine(classifier.judge(), settings["batch_size"])
        problems = list(_problems(found, engine, images, labels))
    return Verification(sum(len(part.example) for part in found.witnesses.values()), problems)


def _read_examples(found: Results, dataset: str | None) -> tuple[np.ndarray, np.ndarray]:
    data = found.settings["data"] or {"source": {}, "split": "test", "held_out": None}
    fields = {**data["source"], **({"dataset": dataset} if dataset else {})}
    if not fields:
        raise UserError("These results do not say where the examples are: give --dataset.")
    source = open_split(DataConfig(**fields), data["split"], found.class_names, found.threat.fill)
    return source.first(data["split"], found.num_examples, data["held_out"])


def _problems(
    found: Results, engine: Engine, images: np.ndarray, labels: np.ndarray
) -> Iterator[str]:
    clean = found.verdicts["clean"]
    if not engine.target.randomised:
        margin = _relative_margin(engine, images, labels)
        yield from _listed(
            "clean", "have another verdict", np.where(clean, margin, -margin) > _ROUNDING
        )
    robust = {threat: clean.copy() for threat in THREATS}
    for name, part in found.witnesses.items():
        if not _well_formed(part, images):
            yield f"{name}: the arrays do not fit these examples."
            return
        terms = found.witness_sets[name]
        inside = allowed = membership.within(part, images, found.threat)
        if terms["percent"] < 100:
            allowed = membership.within(part, images, ThreatModel(**terms["budgets"]))
        threat = ATTACK_THREATS.get(name, terms["threat"])
        yield from _listed(name, f"lie outside the {threat} threat", ~allowed[threat], part)
        yield from _listed(name, "are classified correctly", ~_fool(engine, part, labels), part)
        for other in THREATS:
            robust[other][part.example[inside[other]]] = False
        if name in found.accuracy:
            standing = clean & ~np.isin(np.arange(len(clean)), part.example)
            yield from _compared(name, standing, found.verdicts[name], found.accuracy[name])
    yield from _compared("clean", clean, clean, found.accuracy["clean"])
    for threat, figure in found.searched.items():
        yield from _compared(threat, robust[threat], found.verdicts[f"robust_{threat}"], figure)


def _well_formed(part: Witnesses, images: np.ndarray) -> bool:
    count = len(part.example)
    shapes = [(count,), (count, 3), (count, *images.shape[1:])]
    return (
        [array.shape for array in part] == shapes
        and part.example.dtype.kind in "iu"
        and bool(((part.example >= 0) & (part.example < len(images))).all())
    )


def _relative_margin(engine: Engine, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    margins = np.zeros(len(labels))
    for start in range(0, len(labels), _BLOCK):
        block = slice(start, start + _BLOCK)
        points = as_unit(images[block]).astype(np.float32)
        scores, margin = engine.decide(points, labels[block])
        sizes = np.where(np.abs(scores) < 1e29, np.abs(scores), 0)
        margins[block] = margin / np.maximum(sizes.max(axis=1), 1e-30)
    return margins


def _fool(engine: Engine, part: Witnesses, labels: np.ndarray) -> np.ndarray:
    """A randomised model needs to err on a witness in only one of many draws."""
    fooled = np.zeros(len(part.example), bool)
    for _ in range(_RANDOM_DRAWS if engine.target.randomised else 1):
        rows = np.flatnonzero(~fooled)
        margin = _relative_margin(engine, part.image[rows], labels[part.example[rows]])
        fooled[rows] = margin >= -_ROUNDING
    return fooled


def _listed(
    name: str, fault: str, faulty: np.ndarray, part: Witnesses | None = None
) -> Iterator[str]:
    examples = np.flatnonzero(faulty) if part is None else part.example[faulty]
    if len(examples):
        kind = "example(s)" if part is None else "witness(es)"
        yield f"{name}: {len(examples)} {kind} {fault}, such as example {examples[0]}."


def _compared(name: str, proved: np.ndarray, stored: np.ndarray, figure: float) -> Iterator[str]:
    if not np.array_equal(proved, stored) or abs(proved.mean() - figure) > 1e-9:
        yield f"{name}: the results say {figure:.2%}, but the witnesses give {proved.mean():.2%}."
