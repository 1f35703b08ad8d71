"""`crobust demo`: compare the paper's attack, ours and a proof on three small MNIST models."""

import dataclasses
import logging

from tf_crobust import report
from tf_crobust.config import AttackConfig, DataConfig, TrainConfig
from tf_crobust.evaluation import evaluate_dataset
from tf_crobust.report import Results
from tf_crobust.report.tables import Table
from tf_crobust.runtime import compat
from tf_crobust.store import files, legacy
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.threat import ThreatModel
from tf_crobust.training import train

log = logging.getLogger(__name__)

_DATASET = "mnist_5k"
# At MNIST's usual ε of 0.3, a minute of training leaves almost nothing under composition.
_THREAT = ThreatModel(epsilon=0.1)
_TRAINED = {"Natural": "natural", "TRADES All": "all"}
# Its training left out the digits of mnist_5k.
_SHIPPED = "mnist_certified_small_noise"
_CELLS = 40_000
_NATURAL_EPOCHS = 2  # It has learnt the clean digits by then.
_PAPERS_ATTACK = "pgd_comp_rt"


def run_demo(
    output_dir: files.PathLike, epochs: int, train_examples: int | None, num_examples: int
) -> dict[str, Results]:
    """Trains and attacks two small models, proves a shipped one, and writes one page of all."""
    owned = OwnedFolder(output_dir)
    if legacy.has_demo_page(output_dir):
        owned.adopt(report.PAGE)
    owned.refuse_foreign(report.PAGE)
    attacks = AttackConfig((_PAPERS_ATTACK, "standard"), ("composition",))
    found = {}
    for title, defense in _TRAINED.items():
        log.info("Training the %s model, and attacking it", title)
        passes = min(epochs, _NATURAL_EPOCHS) if defense == "natural" else epochs
        run_dir = files.join(output_dir, f"{defense}-{passes}-epochs")
        config = TrainConfig(DataConfig(_DATASET), _THREAT, defense, network="strided_cnn")
        config = config if defense == "natural" else dataclasses.replace(config, beta=3.0)
        train(dataclasses.replace(config, epochs=passes, train_examples=train_examples), run_dir)
        found[title] = evaluate_dataset(
            run_dir,
            config=attacks,
            num_examples=num_examples,
            output_dir=files.join(run_dir, "results"),
        )
    if compat.KERAS_3:  # Keras 2 cannot open it.
        log.info("Proving and attacking the shipped model %s", _SHIPPED)
        found["Certified, shipped"] = evaluate_dataset(
            _SHIPPED,
            {"dataset": _DATASET},
            config=dataclasses.replace(attacks, certify=True, cells=_CELLS),
            num_examples=num_examples,
            output_dir=files.join(output_dir, _SHIPPED),
        )
    report.write_page(found, files.join(output_dir, report.PAGE))
    return found


def as_text(found: dict[str, Results]) -> str:
    """The demo's one table, and how to read it."""

    def row(title: str, each: Results) -> list[str]:
        figures = [
            each.accuracy["clean"],
            each.accuracy[_PAPERS_ATTACK],
            each.robust_accuracy["composition"],
        ]
        shown = ["-" if figure is None else f"{figure:.0%}" for figure in figures]
        proved = f"{each.certified['composition']:.0%}" if each.certified else "-"
        return [title, *shown, proved]

    header = ["Model", "Clean", "The paper's attack", "Our attack", "Proved"]
    return (
        f"Accuracy on {found['Natural'].num_examples} digits that may be turned by "
        f"{_THREAT.max_rotation:g}°, shifted by {_THREAT.max_translation:g} pixels, "
        f"and given noise of {_THREAT.epsilon:g}:\n\n"
        f"{Table(header, [row(*pair) for pair in found.items()])}\n\n"
        "The paper's attack picks a transform and then the noise. Ours searches both together.\n"
        "No attack can go below a proved figure. None of the models was trained on these digits."
    )
