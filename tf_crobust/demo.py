"""The whole path in a few minutes: train, export, attack, report."""

from tf_crobust import files, report
from tf_crobust.config import DataConfig, TrainConfig
from tf_crobust.evaluation import evaluate_dataset
from tf_crobust.results import RECORD, Results
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.threat import ThreatModel
from tf_crobust.training import train

_DATASET = "mnist_5k"
# At MNIST's usual ε of 0.3, a minute of training leaves almost nothing under composition.
_THREAT = ThreatModel(epsilon=0.1)
_MODELS = {"Natural": "natural", "TRADES All": "all"}


def run_demo(
    output_dir: files.PathLike, epochs: int, train_examples: int | None, num_examples: int
) -> dict[str, Results]:
    owned = OwnedFolder(output_dir)
    if _holds_page_of_these_models(output_dir):
        owned.adopt(report.PAGE)
    owned.refuse_foreign(report.PAGE)
    found = {}
    for title, defense in _MODELS.items():
        run_dir = files.join(output_dir, defense)
        config = TrainConfig(
            DataConfig(_DATASET),
            _THREAT,
            defense,
            beta=3.0,
            network="strided_cnn",
            epochs=epochs,
            train_examples=train_examples,
        )
        train(config, run_dir)
        found[title] = evaluate_dataset(
            run_dir, num_examples=num_examples, output_dir=files.join(run_dir, "results")
        )
    report.write_page(found, files.join(output_dir, report.PAGE))
    return found


def _holds_page_of_these_models(folder: files.PathLike) -> bool:
    """A demo from before the ledger is known by the fingerprint that its page shows."""
    page, results_dir = files.join(folder, report.PAGE), files.join(folder, "natural", "results")
    if not (files.gfile.exists(page) and files.gfile.exists(files.join(results_dir, RECORD))):
        return False
    fingerprint = Results.load(results_dir, arrays=False).fingerprints["model_fingerprint"]
    return f"Model {fingerprint};".encode() in files.read_bytes(page)
