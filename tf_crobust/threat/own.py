"""Users' own families of transforms: finding them by name, and describing them for records."""

import copy
import hashlib
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_crobust import user_code
from tf_crobust.errors import UserError
from tf_crobust.threat.family import Transform
from tf_crobust.threat.late import Tensor


class Recorded(Transform):
    """A family that is known from a record alone. Its code is never imported, so it cannot run."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record, self.limits = dict(record), record["limits"]

    @property
    def name(self) -> str:
        return str(self.record["class"])

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        raise UserError(
            f"The stored threat has a transform of your own, {self.name}, and code that a record "
            f"names is never run. Name it again, as in --transforms=my_module:{self.name}."
        )


def resolved(given: Any) -> Transform:
    """The family that an object, a class, a `module:Class` or a record stands for."""
    if isinstance(given, str) and user_code.NAME.fullmatch(given):
        given = user_code.imported(given, "transforms")
    elif isinstance(given, Mapping):
        given = Recorded(given)
    family = given() if isinstance(given, type) and issubclass(given, Transform) else given
    if not isinstance(family, Transform) or type(family).apply is Transform.apply:
        raise UserError(
            f"{family!r} must be a cr.Transform that has an apply method, or its module:Class."
        )
    if not isinstance(family.limits, Mapping) or not family.limits:
        raise UserError(f'{family.name} needs limits, such as {{"strength": (0.0, 0.4)}}.')
    for name, ends in family.limits.items():
        if not re.fullmatch(r"[a-z][a-z\d_]{0,39}", str(name)):
            raise UserError(
                f"{family.name} cannot call a parameter {name!r}: use small letters, digits and "
                "underscores."
            )
        if not _is_range_around_zero(ends):
            raise UserError(
                f"The limits of {name} must be (least, greatest), with 0 between them, since 0 "
                f"leaves the image as it is; got {ends!r}."
            )
    return family


def _is_range_around_zero(ends: Any) -> bool:
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    is_finite = is_pair and all(isinstance(e, numbers.Real) and math.isfinite(e) for e in ends)
    return is_finite and ends[0] <= 0 <= ends[1]


def described(family: Transform) -> dict[str, Any]:
    """Its class's name, its limits, its settings and a digest of its code."""
    limits = {name: [float(end) for end in ends] for name, ends in family.limits.items()}
    if isinstance(family, Recorded):
        return family.record | {"limits": limits}
    record = user_code.described(family, type(family).apply, _digest)
    record["settings"].pop("limits", None)
    return record | {"limits": limits}


def _digest(value: Any) -> str:
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:32]


def narrowed(family: Transform, parameter: str, percent: int) -> Transform:
    """The family with the limits of that parameter, if it has it, at a share of their size."""
    if parameter not in family.limits:
        return family
    low, high = (end * percent / 100 for end in family.limits[parameter])
    other = copy.copy(family)
    object.__setattr__(other, "limits", {**family.limits, parameter: (low, high)})
    return other
