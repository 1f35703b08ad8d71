"""The one reader of stored records. It brings a record of any earlier release up to date."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tf_crobust import config
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files
from tf_crobust.threat import ThreatModel

Record = dict[str, Any]


class Format(NamedTuple):
    """A kind of record. A new entry needs only a default; a changed meaning needs a new version.

    Args:
        defaults: for each entry that an earlier record may lack, the value that it then meant.
        migrations: steps that work out what no default can. Each leaves a newer record alone.
    """

    defaults: Callable[[], Record] = dict
    migrations: tuple[Callable[[Record], None], ...] = ()
    version: int = 1


def read(path: files.PathLike) -> Record:
    """A record, of the format that its file's name stands for."""
    name = os.path.basename(path)
    kind = next((kind for names, kind in FORMATS.items() if re.fullmatch(names, name)), Format())
    record = files.read_json(path, kind.version)
    with naming_damage(path):
        for migrate in kind.migrations:
            migrate(record)
        return _with_defaults(record, json.loads(json.dumps(kind.defaults())))


def build(kind: Any, stored: Record) -> Any:
    """A dataclass from stored settings. One that it does not know is refused, not ignored."""
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := sorted(set(stored) - known):
        raise UserError(f"The setting {unknown[0]} is from a later release: upgrade tf_crobust.")
    return kind(**stored)


def pick(kind: Any, stored: Record) -> Any:
    """A dataclass from those entries of a wider record that are its fields."""
    names = [field.name for field in dataclasses.fields(kind)]
    return kind(**{name: stored[name] for name in names if name in stored})


@contextlib.contextmanager
def naming_damage(path: files.PathLike) -> Iterator[None]:
    """Turns what goes wrong in using an edited or broken record into a sentence."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path} is damaged ({cause}): restore it, or make it again.") from error


def _with_defaults(record: Record, defaults: Record) -> Record:
    for name, default in defaults.items():
        if isinstance(default, dict) and default:
            if isinstance(record.get(name), dict):
                _with_defaults(record[name], default)
        else:
            record.setdefault(name, default)
    return record


def _defaults_of(*kinds: Any, but: tuple[str, ...] = ()) -> Record:
    """A setting's default must be what releases without that setting did."""
    return {
        field.name: field.default
        for kind in kinds
        for field in dataclasses.fields(kind)
        if field.default is not dataclasses.MISSING and field.name not in but
    }


def _training(*but: str) -> Record:
    parts = {"data": _defaults_of(config.DataConfig), "threat": _defaults_of(ThreatModel)}
    return {"settings": _defaults_of(config.TrainConfig, but=but) | parts}


def _evaluation() -> Record:
    settings = _defaults_of(config.AttackConfig, config.ModelConfig)
    return {
        "settings": settings | {"threat": _defaults_of(ThreatModel), "own_attacks": {}},
        "fingerprints": dict.fromkeys(("model_graph", "surrogate_graph", "search_fingerprint")),
    }


def _date_the_attacks(results: Record) -> None:
    """Only `standard`'s first version would leave an example standing without a run from grey."""
    if "attack_version" not in results:
        settings, stages = results["settings"], {stage["name"] for stage in results["stages"]}
        is_due = "standard" in settings["attacks"] and "composition" in settings["threats"]
        stood = is_due and results["robust_accuracy"]["composition"]
        results["attack_version"] = 1 if stood and "joint_from_grey" not in stages else 2


FORMATS = {
    r"config\.json": Format(_training),
    r"results\.json": Format(_evaluation, (_date_the_attacks,)),
    r"job\.json": Format(_evaluation),
    r"search\.json": Format(
        lambda: _training("beta") | {"search": _defaults_of(config.TuneConfig)}
    ),
    r"epoch-\d+\.json": Format(lambda: {"attack_version": None}),
    r"study\.json": Format(
        lambda: (
            _training(*config.ROW_SETTINGS)
            | {"attacks": _defaults_of(config.StudyConfig, but=config.GRID_SETTINGS)}
        )
    ),
    r"theory\.json": Format(lambda: {"settings": _defaults_of(config.TheoryConfig)}),
}
