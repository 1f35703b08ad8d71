"""Import what a user names as `my_module:name`, and describe a user's object for a record.

Nothing that a stored record names is ever imported.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_crobust.errors import UserError, first_line

NAME = re.compile(r"[\w.]+:\w+")


def imported(name: str, flag: str) -> Any:
    """The object of that name, from an installed module or one in the working folder."""
    module, attribute = name.split(":")
    if os.getcwd() not in sys.path:  # As under `python -m`, which an installed command is not.
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import --{flag}={name}: {first_line(error)}.") from error


def described(instance: Any, method: Any, digest: Callable[[Any], str]) -> dict[str, Any]:
    """Its class, its settings and a digest of its code, so that no other resumes its work."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {"class": type(value).__name__, **vars(value)}
        if hasattr(value, "__array__"):
            return digest(np.asarray(value))
        return getattr(value, "__qualname__", type(value).__name__)

    public = {name: value for name, value in vars(instance).items() if not name.startswith("_")}
    settings = json.loads(json.dumps(public, default=plain, skipkeys=True), parse_constant=str)
    kind: Any = type(instance)
    code = digest(_source(kind, method))
    return {"class": kind.__name__, "settings": settings, "code": code}


@functools.cache
def _source(kind: type, method: Any) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):  # A notebook keeps the source of functions alone.
        return repr((method.__code__.co_code, [c for c in method.__code__.co_consts if _plain(c)]))


def _plain(constant: Any) -> bool:
    return isinstance(constant, int | float | str)
