"""What an evaluation is asked to do, and the checks of that before any long work."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.given import Given
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.errors import UserError, check_choice
from tf_crobust.findings import Finding
from tf_crobust.models.protocol import Loaded
from tf_crobust.proofs.certification import refuse_huge_limits
from tf_crobust.store import spool
from tf_crobust.threat import NORMS, ThreatModel
from tf_crobust.threat.model import BUDGETS
from tf_crobust.warp_checks import check_own_transforms


@dataclasses.dataclass(frozen=True)
class Job:
    """An evaluation with its data in hand.

    Args:
        labels: None to take the model's own answers.
        data: where the examples came from, for `verify` to find them again.
        findings: about the data.
        class_orders: for the flag of each other likely order, the new number of each class.
        command: the command line that asked for it.
    """

    model: Loaded
    images: np.ndarray
    labels: np.ndarray | None
    threat: ThreatModel
    config: AttackConfig
    model_config: ModelConfig
    surrogate: Loaded | None = None
    class_names: list[str] | None = None
    data: dict[str, Any] | None = None
    findings: Sequence[Finding] = ()
    class_orders: Mapping[str, np.ndarray] | None = None
    command: str | None = None


def refuse_misfits(job: Job, attacks: dict[str, Any]) -> None:
    if "l2" in job.config.threats and job.threat.norm != "l2":
        raise UserError("The threat l2 needs a budget in that norm: give --norm=l2 and --epsilon.")
    if job.model.scales_pixels and job.model_config.states_scale:
        raise UserError(f"{job.model.path} scales its own pixels: leave out the --input flags.")
    for name in job.config.curves:
        check_choice("curves", name, [*BUDGETS, *job.threat.own_limits])
        if name in BUDGETS and name not in ("epsilon", "rotation") and not job.threat.budget(name):
            raise UserError(f"A curve of {name} needs a limit above zero: give --{BUDGETS[name]}.")
    proves_warps = job.config.certify and bool(set(job.config.threats) - set(NORMS))
    check_own_transforms(job.threat, as_unit(spool.read(job.images, slice(8))), proves_warps)
    if proves_warps:
        refuse_huge_limits(job.threat, job.images.shape[1:])
    for given in (attack for attack in attacks.values() if isinstance(attack, Given)):
        shapes = (), (len(job.images), 3), (len(job.images), len(job.threat.space.names))
        if (
            given.images.shape != job.images.shape
            or getattr(given.transforms, "shape", ()) not in shapes
        ):
            raise UserError(
                f"There must be one adversarial image for each example, {job.images.shape}, and "
                f"any transforms must be {shapes[2]}; got {given.images.shape}."
            )
