"""The trained models that come with the package, each with a card that describes it."""

import json
import re
from pathlib import Path
from typing import Any

import keras

from tf_crobust.errors import check_choice
from tf_crobust.store import saving

_FOLDER = Path(__file__).parent


def names() -> list[str]:
    """The names that `load`, `card` and `--model` take."""
    return sorted(path.stem for path in _FOLDER.glob("*.keras"))


def load(name: str) -> keras.Model:
    """A shipped Keras 3 network, from pixels in [0, 1] to logits.

    cr.models.load("mnist_certified").predict(images / 255)
    """
    check_choice("The model's name", name, names())
    return saving.load_keras(_FOLDER / f"{name}.keras")


def card(name: str) -> dict[str, Any]:
    """A model's `description`, its `threat`, its `figures`, and the `command` that trained it."""
    check_choice("The model's name", name, names())
    stages = [*_FOLDER.glob(f"{name}_start.flags"), _FOLDER / f"{name}.flags"]
    described = json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    return {"name": name, **described, "command": " && ".join(map(_command, stages))}


def record(name: str) -> dict[str, Any]:
    """What an evaluation takes its defaults from."""
    known = card(name)
    defense = re.findall(r"--defense=(\S+)", known["command"])[-1]
    data = {"dataset": known["dataset"]}
    return {"settings": {"threat": known["threat"], "data": data, "defense": defense}}


def _command(flag_file: Path) -> str:
    lines = flag_file.read_text(encoding="utf-8").splitlines()
    flags = [line for line in lines if line.startswith("--")]
    return " ".join(["crobust train", *flags, f"--output_dir=runs/{flag_file.stem}"])
