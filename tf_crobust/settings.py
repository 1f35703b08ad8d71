"""Declare a setting once. Its checks, its flag and its line in the reference come from that."""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tf_crobust.errors import UserError, check_choice, check_range

REQUIRED: Any = dataclasses.MISSING


class Setting(NamedTuple):
    """What `setting` declared about a field.

    Args:
        defines_search: whether figures compare only where it is the same.
    """

    help: str
    low: float | None
    high: float
    choices: Collection[Any]
    defines_search: bool

    def check(self, name: str, value: Any) -> None:
        """Refuses a value that is out of range, or not among the choices. It may have both."""
        if self.low is not None and not (self.choices and isinstance(value, str)):
            check_range(name, value, self.low, self.high)
        elif any(isinstance(choice, str) for choice in self.choices):
            check_choice(name, value, self.choices)
        elif self.choices and value not in self.choices:
            raise UserError(f"{name} must be {' or '.join(map(str, self.choices))}; got {value}.")


def setting(
    default: Any,
    help: str,
    low: float | None = None,
    high: float = math.inf,
    *,
    choices: Collection[Any] = (),
    defines_search: bool = False,
) -> Any:
    """A field of a `Settings` dataclass. In a tuple, the range or the choices apply to each item.

    effort: float = setting(1.0, "Scales the work of the attacks.", 0.01, 100)
    """
    metadata = {"setting": Setting(help, low, high, choices, defines_search)}
    return dataclasses.field(default=default, metadata=metadata)


def same_as(config: Any, name: str) -> Any:
    """A field that is declared like the field `name` of another config."""
    field = config.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


def declared(config: Any) -> list[tuple[dataclasses.Field, Setting]]:
    """The fields of a dataclass that were made by `setting`, with their declarations."""
    fields = dataclasses.fields(config)
    return [(field, field.metadata["setting"]) for field in fields if field.metadata]


def value_type(field: dataclasses.Field) -> Any:
    """A field's annotation, without its `| None`."""
    is_union = typing.get_origin(field.type) in (types.UnionType, typing.Union)
    return typing.get_args(field.type)[0] if is_union else field.type


def is_sequence(kind: Any) -> bool:
    """Whether an annotation is that of several values."""
    return typing.get_origin(kind) in (tuple, list, Sequence)


def check_values(config: Any, /, **values: Any) -> None:
    """Checks values by the declarations of the config's fields of the same names."""
    for field, declaration in declared(config):
        value: Any = values.get(field.name)
        if field.name in values and not (value is None and field.default is None):
            for item in value if is_sequence(value_type(field)) else [value]:
                declaration.check(field.name, item)


class Settings:
    """The base of a dataclass whose fields are made by `setting`. It checks them when built."""

    def __init_subclass__(cls) -> None:
        lines = [
            f"    {name}: {field.metadata['setting'].help}"
            for name, field in vars(cls).items()
            if isinstance(field, dataclasses.Field) and field.metadata
        ]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *lines])

    def __post_init__(self) -> None:
        check_values(self, **vars(self))
