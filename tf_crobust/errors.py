"""Errors that a user can mend, and the checks that raise them."""

import math
import numbers
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in what we were given. The message names the cause and the remedy."""


class DivergedError(UserError):
    """Training met a non-finite loss or weight."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses a value that is not among the choices."""
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuses a value outside [low, high]. None stands for a default, and passes."""
    if value is None:
        return
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= value <= high):
        wanted = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be a number {wanted}; got {value!r}.")


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
