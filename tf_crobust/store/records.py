"""Read stored records, convert between them and settings, and compare two of them."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator
from typing import Any

from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files, legacy
from tf_crobust.threat import ThreatModel

Record = dict[str, Any]


def read(path: files.PathLike) -> Record:
    """A record of this release or an earlier one, in today's form."""
    record = files.read_json(path)
    with naming_damage(path):
        legacy.update(record, path)
    return record


def plain(config: Any) -> Record:
    """A dataclass of settings, as a record holds it."""
    if isinstance(config, ThreatModel):
        return config.record()
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: plain(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}


def build(kind: Any, stored: Record) -> Any:
    """A dataclass from stored settings. An unknown setting is refused, not ignored."""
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
    """Turns an error from using an edited or broken record into a message that names the file."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path} is damaged ({cause}): restore it, or make it again.") from error


def differences(name: str, stored: Any, wanted: Any, ignored: Collection[str]) -> Iterator[str]:
    """A phrase for each setting in which a stored entry differs from the wanted one."""
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        wanted = json.loads(json.dumps(wanted))
        if stored != wanted:
            yield f"its {name} is {stored}, not {wanted}"
        return
    unset = _unset_threat() if name == "threat" else legacy.RETIRED_SETTINGS
    for key in wanted | stored:
        if key in ignored:
            continue
        if key in wanted or key in unset:
            default = unset.get(key)
            yield from differences(key, stored.get(key, default), wanted.get(key, default), ignored)
        else:
            yield f"its setting {key} is from a later release of tf_crobust"


def _unset_threat() -> Record:
    """What each field of a threat means where a record leaves it out."""
    return json.loads(json.dumps(vars(ThreatModel(epsilon=0))))
