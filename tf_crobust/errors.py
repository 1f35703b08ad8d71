"""Errors that a user can mend, and the checks that raise them."""

import contextlib
import errno
import math
import numbers
import os
from collections.abc import Collection, Iterator


class UserError(ValueError):
    """A mistake in what we were given. The message names the cause and the remedy."""


class DivergedError(UserError):
    """Training met a non-finite loss or weight, or collapsed and could not recover."""


class NoGainError(UserError):
    """Hardening gave no model that is better than the original."""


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


@contextlib.contextmanager
def explaining_full_tmpdir() -> Iterator[None]:
    """Turns a lack of room for temporary files into a message, whichever library meets it."""
    try:
        yield
    except Exception as error:
        signs = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT)), "No usable temporary directory"]
        if isinstance(error, UserError) or not any(sign in str(error) for sign in signs):
            raise
        raise UserError(
            f"There is no room for temporary files in {os.environ.get('TMPDIR', '/tmp')}: free "
            "some, or set TMPDIR to a folder on a larger disk, and run the same command again."
        ) from error


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
