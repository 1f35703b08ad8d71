"""The trained models that come with the package, each with a card that describes it."""

import json
from pathlib import Path
from typing import Any

import keras

from tf_crobust.errors import check_choice
from tf_crobust.models.keras import keras_files
from tf_crobust.store import legacy

_FOLDER = Path(__file__).parent


def names() -> list[str]:
    """The names that `load`, `card` and `--model` take."""
    return sorted(path.stem for path in _FOLDER.glob("*.keras"))


def load(name: str) -> keras.Model:
    """A shipped Keras 3 network, from pixels in [0, 1] to logits.

    cr.models.load("mnist_certified").predict(images / 255)
    """
    check_choice("The model's name", name, names())
    return keras_files.load_network(file_of(name))


def file_of(name: str, fingerprint: str | None = None) -> str:
    """The file of that name, or the one that an earlier release had with that fingerprint."""
    return str(_FOLDER / f"{legacy.EARLIER_MODELS.get(fingerprint, name)}.keras")


def card(name: str) -> dict[str, Any]:
    """A model's `description`, `defense`, `threat` and `figures`, and its training `command`."""
    check_choice("The model's name", name, names())
    described = json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    return {"name": name, **described, "command": _command(name)}


def record(name: str) -> dict[str, Any]:
    """What an evaluation takes its defaults from."""
    known = card(name)
    data = {"dataset": known["dataset"]}
    return {"settings": {"threat": known["threat"], "data": data, "defense": known["defense"]}}


def _command(run: str) -> str:
    """What trains a run, after the runs that it goes on from."""
    lines = (_FOLDER / f"{run}.flags").read_text(encoding="utf-8").splitlines()
    flags = [line for line in lines if line.startswith("--")]
    earlier = [_command(Path(flag).name) for flag in flags if flag.startswith("--init_from=")]
    return " && ".join([*earlier, " ".join(["crobust train", *flags, f"--output_dir=runs/{run}"])])
