"""Flags that several verbs have, and the configs that they make."""

import dataclasses
import fractions
import os
from typing import Any

from absl import flags

from tf_crobust import config
from tf_crobust.errors import UserError
from tf_crobust.threat import NORMS, ThreatModel, resolve_threat


class _Fraction(flags.ArgumentParser):
    def parse(self, argument: str) -> float:
        try:
            top, slash, bottom = str(argument).partition("/")
            return float(fractions.Fraction(top) / fractions.Fraction(bottom if slash else 1))
        except (ValueError, ZeroDivisionError):
            raise ValueError("expected a number such as 0.3 or 8/255") from None


class _Fractions(_Fraction):
    def parse(self, argument: str) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(map(super().parse, argument.split(",")))


class _Integers(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[int, ...]:
        try:
            return tuple(map(int, argument.split(",")))
        except ValueError:
            raise ValueError("expected whole numbers, such as 0,1,2") from None


class _ImageSize(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[int, int]:
        sides = argument.lower().replace("×", "x").replace(",", "x").split("x")
        if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
            raise ValueError("expected a side such as 32, or HEIGHTxWIDTH")
        return int(sides[0]), int(sides[-1])


class _Path(flags.ArgumentParser):
    def parse(self, argument: str) -> str:
        if not argument:
            raise ValueError("expected a name or a path")
        return os.path.expanduser(argument)  # Shells leave a ~ after = alone.


class Flags(flags.FlagValues):
    """One verb's flags. Each verb has its own set, as several give one name different meanings."""

    def text(self, name: str, default: str | None, meaning: str) -> None:
        """A name or a path."""
        self._define(_Path(), name, default, meaning)

    def texts(self, name: str, meaning: str) -> None:
        """A name or a path that may be given several times."""
        flags.DEFINE_multi(
            _Path(), flags.ArgumentSerializer(), name, None, meaning, self, "crobust"
        )

    def integers(self, name: str, meaning: str) -> None:
        """Whole numbers with commas between."""
        self._define(_Integers(), name, None, meaning)

    def number(self, name: str, default: float | None, meaning: str) -> None:
        """A number, or a fraction such as 8/255."""
        self._define(_Fraction(), name, default, meaning)

    def numbers(self, name: str, meaning: str) -> None:
        """Such numbers with commas between."""
        self._define(_Fractions(), name, None, meaning)

    def size(self, name: str, meaning: str) -> None:
        """An image's side, or its height and width."""
        self._define(_ImageSize(), name, None, meaning)

    def integer(
        self, name: str, default: int | None, meaning: str, least: int | None = None
    ) -> None:
        """A whole number."""
        flags.DEFINE_integer(name, default, meaning, least, flag_values=self, module_name="crobust")

    def switch(self, name: str, default: bool | None, meaning: str) -> None:
        """On with --NAME, and off with --noNAME."""
        flags.DEFINE_boolean(name, default, meaning, flag_values=self, module_name="crobust")

    def choice(
        self, name: str, default: str | None, choices: tuple[str, ...], meaning: str
    ) -> None:
        """One of a few words."""
        flags.DEFINE_enum(name, default, choices, meaning, flag_values=self, module_name="crobust")

    def listing(self, name: str, default: str | None, meaning: str) -> None:
        """Words with commas between."""
        flags.DEFINE_list(name, default, meaning, flag_values=self, module_name="crobust")

    def require(self, *names: str) -> None:
        """Refuses to go on without these flags."""
        for name in names:
            if self[name].value is None:
                raise UserError(f"--{name} is required: {self[name].help}")

    def given_for(self, dataclass: Any) -> dict[str, Any]:
        """The values, where set, of the flags named like the fields of a config."""
        names = [field.name for field in dataclasses.fields(dataclass) if field.name in self]
        return {name: self[name].value for name in names if self[name].value is not None}

    def _define(self, parser: flags.ArgumentParser, name: str, default: Any, meaning: str) -> None:
        flags.DEFINE(parser, name, default, meaning, self, flags.ArgumentSerializer(), "crobust")


def define_data(values: Flags) -> None:
    """The flags of a `DataConfig`."""
    values.text("dataset", None, "A TFDS name, mnist_5k, .npz or .npy files, or an image folder.")
    values.text("data_dir", None, "Where TFDS keeps its data sets.")
    values.text("manual_dir", None, "Files that TFDS uses in place of downloads.")
    values.size("image_size", "Resize image files and TFDS images to SIDE or HEIGHTxWIDTH.")
    values.integer("resize", None, "Resize the shorter side of each image to this, before --crop.")
    values.integer("crop", None, "Cut a square of this side from the centre of each image.")
    values.integer("channels", None, "Convert image files and TFDS images to 1 or 3 channels.")
    values.integer("first_label", None, "1 if the data numbers its classes from 1, and not from 0.")


def define_threat(values: Flags) -> None:
    """The flags of a `ThreatModel`."""
    values.number("epsilon", None, "The noise budget on a scale of 0 to 1, such as 0.3 or 8/255.")
    values.choice("norm", None, tuple(NORMS), "How noise is measured; linf unless the run says.")
    values.number("max_rotation", None, "Degrees either way; 30 unless the model's run says.")
    values.number("max_translation", None, "Pixels along each axis; 3 unless the model's run says.")
    values.number("fill", None, "What a warp reads outside the image: 0 (black) to 1 (white).")


def define_input(values: Flags) -> None:
    """The flags that say what pixels a user's model takes."""
    values.integer("input_range", None, "1 or 255: the value of white that the model expects.")
    values.numbers("input_mean", "Subtracted after that scaling; one value, or one per channel.")
    values.numbers("input_std", "Then divided by.")
    values.choice("channel_order", None, config.CHANNEL_ORDERS, "The order of the model's colours.")


def define_devices(values: Flags) -> None:
    """The flags that say where and how the work runs."""
    values.choice("strategy", "auto", config.STRATEGIES, "How to spread the work over devices.")
    values.text("tpu", None, "The name or address of a remote TPU.")
    values.switch("xla", True, "Compile steps with XLA on a GPU; --noxla if it lacks an op.")
    values.switch("deterministic", False, "Use only ops that repeat exactly, to resume on a GPU.")


def define_training(values: Flags) -> None:
    """All the flags of a training run but β."""
    define_data(values)
    define_threat(values)
    define_devices(values)
    values.text("output_dir", None, "The folder to write to. The same command resumes there.")
    values.text("defense", "all", f"{', '.join(config.DEFENSES)}, or module:Class.")
    values.choice("recipe", "fast", config.RECIPES, "The source of every setting left unset.")
    values.text(
        "network",
        None,
        f"{', '.join(config.NETWORKS)}, wrn-DEPTH-WIDTH, a .keras file, or module:function.",
    )
    values.text("init_from", None, "A finished run or a .keras file to fine-tune.")
    define_input(values)
    values.integer("epochs", None, "Passes over the training images.")
    values.integer("batch_size", None, "Images per step, over all replicas.")
    values.number("learning_rate", None, "The highest learning rate.")
    values.number("weight_decay", None, "The coupled (L2) weight decay.")
    values.integer("pgd_steps", None, "Steps of the search for noise.")
    values.number("pgd_step_size", None, "The size of each of those steps.")
    values.integer("rt_draws", None, "Keep the worst of this many warps: 10, joint 3, certified 1.")
    values.number("cell", None, "Half the width in pixels of the certified defence's cells; 0.1.")
    values.number("loss_exponent", None, "Above 0, certified gives up on hopeless cells; 0 to 1.")
    values.number("noiseless_share", None, "The share of certified's cells that get no noise; 0.")
    values.number("upright_share", None, "The share of certified's cells that get no warp; 0.")
    values.number("blurred_share", None, "The share of half-pixel warps: joint 0, certified 0.15.")
    values.switch("random_crop", None, "Pad by 4 and crop at random; on for colour images.")
    values.switch("random_flip", None, "Mirror at random; on for colour images.")
    values.integer("train_examples", None, "Train on only this many images.")
    values.integer("validation_examples", None, "Images held out of training: a tenth, up to 2000.")
    values.choice("rt_candidates", "device", ("device", "pipeline"), "Where candidates are warped.")
    values.choice("precision", "auto", config.PRECISIONS, "auto is bfloat16 where it is native.")
    values.integer("seed", 0, "Decides the weights, the data order and every random draw.")
    values.number("checkpoint_seconds", 300, "Save this often, as well as after each epoch.")


def data_config(values: Flags) -> config.DataConfig:
    """The data that the flags name."""
    return config.DataConfig(**values.given_for(config.DataConfig))


def given_budgets(values: Flags) -> dict[str, Any]:
    """The threat flags that were set, already checked."""
    budgets = values.given_for(ThreatModel)
    ThreatModel(**{"epsilon": 0, **budgets})
    return budgets


def train_config(values: Flags) -> config.TrainConfig:
    """The run that the flags describe."""
    values.require("dataset")
    threat = resolve_threat(given_budgets(values), values.dataset)
    settings = config.TrainConfig(
        data_config(values), threat, **values.given_for(config.TrainConfig)
    )
    values.require("output_dir")
    return settings
