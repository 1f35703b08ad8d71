"""Import what a user names as `my_module:name`. Nothing that a stored result names comes here."""

import importlib
import os
import re
import sys
from typing import Any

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
