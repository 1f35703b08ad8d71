"""Flags that several verbs have, and the configs that they make."""

import dataclasses
import fractions
import os
from collections.abc import Collection
from typing import Any

from absl import flags

from tf_crobust import config, settings
from tf_crobust.errors import UserError
from tf_crobust.threat import ThreatModel, resolve_threat
from tf_crobust.threat.presets import PRESETS


class _Fraction(flags.ArgumentParser):
    def parse(self, argument: str) -> float:
        try:
            top, slash, bottom = str(argument).partition("/")
            return float(fractions.Fraction(top) / fractions.Fraction(bottom if slash else 1))
        except (ValueError, ZeroDivisionError):
            raise ValueError("expected a number such as 0.3 or 8/255") from None


class _FractionOr(_Fraction):
    def __init__(self, words: Collection[str]) -> None:
        self._words = words

    def parse(self, argument: str) -> Any:
        try:
            return argument if argument in self._words else super().parse(argument)
        except ValueError:
            raise ValueError(f"expected a number, {' or '.join(self._words)}") from None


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


class _AsTyped(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


_PARSERS = {
    str: _Path(),
    float: _Fraction(),
    tuple[float, ...]: _Fractions(),
    tuple[int, ...]: _Integers(),
    tuple[int, int]: _ImageSize(),
}


class Flags(flags.FlagValues):
    """One verb's flags. Each verb has its own set, as several give one name different meanings."""

    def add(self, *configs: Any) -> None:
        """Defines a flag for each field of these configs that was declared with `setting`."""
        for dataclass in configs:
            for field, declared in settings.declared(dataclass):
                default = None if field.default is settings.REQUIRED else field.default
                if isinstance(default, tuple):
                    default = _AsTyped().serialize(default) or None
                kind = settings.value_type(field)
                self.define(field.name, kind, default, declared.help, choices=declared.choices)

    def define(
        self,
        name: str,
        kind: Any,
        default: Any,
        meaning: str,
        *,
        choices: Collection[Any] = (),
        least: int | None = None,
    ) -> None:
        """Defines one flag. `kind` is the type of its value, as a field would be annotated."""
        here = {"flag_values": self, "module_name": "crobust"}
        if kind is bool:
            flags.DEFINE_boolean(name, default, meaning, **here)
        elif kind is int:
            flags.DEFINE_integer(name, default, meaning, least, **here)
        elif kind is str and choices:
            flags.DEFINE_enum(name, default, list(choices), meaning, **here)
        elif settings.is_sequence(kind) and kind not in _PARSERS:
            flags.DEFINE_list(name, default, meaning, **here)
        else:
            parser = _FractionOr(tuple(choices)) if kind is float and choices else _PARSERS[kind]
            flags.DEFINE(parser, name, default, meaning, serializer=_AsTyped(), **here)

    def define_repeated(self, name: str, meaning: str) -> None:
        """Defines a flag that takes a name or a path, and may be given several times."""
        flags.DEFINE_multi(_Path(), _AsTyped(), name, None, meaning, self, "crobust")

    def require(self, *names: str) -> None:
        """Refuses to go on without these flags."""
        for name in names:
            if self[name].value is None:
                raise UserError(f"--{name} is required: {self[name].help}")

    def given_for(self, dataclass: Any) -> dict[str, Any]:
        """The flags that the user gave, among those named like the fields of a config."""
        names = [field.name for field in dataclasses.fields(dataclass) if field.name in self]
        return {name: self[name].value for name in names if self[name].present}


def define_shared(values: Flags) -> None:
    """The flags for the data, the threat and the devices."""
    values.add(config.DataConfig, ThreatModel)
    meaning = "A mild threat that follows the images' size. Any flag overrides it."
    values.define("preset", str, None, meaning, choices=PRESETS)
    values.define("strategy", str, "auto", "How to spread the work.", choices=config.STRATEGIES)
    values.define("tpu", str, None, "The name or address of a remote TPU.")
    values.define("xla", bool, True, "Compile with XLA; give --noxla if it lacks an op.")
    values.define("deterministic", bool, False, "Use only repeatable ops, to resume on a GPU.")


def define_training(values: Flags) -> None:
    """All the flags of a training run."""
    define_shared(values)
    values.add(config.TrainConfig)
    values.define("output_dir", str, None, "The folder to write to. The same command resumes it.")
    values.define("checkpoint_seconds", float, 300, "Save this often, and after each epoch.")


def given_budgets(values: Flags) -> dict[str, Any]:
    """The threat flags that were set, already checked."""
    budgets = values.given_for(ThreatModel)
    ThreatModel(**{"epsilon": 0, **budgets, "transforms": ()})
    return budgets | ({"preset": values.preset} if values.preset else {})


def train_config(values: Flags) -> config.TrainConfig:
    """The run that the flags describe, but for what `with_whole_threat` adds."""
    values.require("dataset")
    threat = resolve_threat(given_budgets(values) | {"transforms": ()}, values.dataset)
    data = config.DataConfig(**values.given_for(config.DataConfig))
    run = config.TrainConfig(data, threat, **values.given_for(config.TrainConfig))
    values.require("output_dir")
    return run


def with_whole_threat(run: config.TrainConfig, values: Flags) -> config.TrainConfig:
    """Fits `--preset` to the data and imports `--transforms`, once the devices are set up."""
    threat = run.threat
    if values.preset:
        from tf_crobust.training.plan import image_shape_of

        threat = resolve_threat(given_budgets(values), values.dataset, None, image_shape_of(run))
    threat = dataclasses.replace(threat, transforms=values.transforms or ())
    return dataclasses.replace(run, threat=threat)
