"""What an evaluation is asked to do, and the checks of that before any long work."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.given import Given
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.data.classes import Classes
from tf_crobust.errors import UserError, check_choice
from tf_crobust.findings import Finding, Severity
from tf_crobust.models.protocol import Loaded
from tf_crobust.proofs.certification import refuse_huge_limits
from tf_crobust.store import spool
from tf_crobust.threat import NORMS, ThreatModel
from tf_crobust.threat.model import BUDGETS
from tf_crobust.warp_checks import check_transforms


@dataclasses.dataclass(frozen=True)
class Job:
    """An evaluation with its data in hand.

    Args:
        labels: None to take the model's own answers.
        data: where the examples came from, for `verify` to find them again.
        findings: about the data.
        command: the command line that asked for it.
        sample: examples of every class of the data, if the job has only some of it.
        places: where the examples lay among those that were given, if `errors` left some out.
    """

    model: Loaded
    images: np.ndarray
    labels: np.ndarray | None
    threat: ThreatModel
    config: AttackConfig
    model_config: ModelConfig
    surrogate: Loaded | None = None
    classes: Classes = Classes()
    data: dict[str, Any] | None = None
    findings: Sequence[Finding] = ()
    command: str | None = None
    sample: tuple[np.ndarray, np.ndarray] | None = None
    places: np.ndarray | None = None


def of_training_images(job: Job) -> Iterator[Finding]:
    """Examples that the user picked one by one stay, even if they trained the model."""
    trained_on = job.model.trained_on
    if trained_on and (count := trained_on.holds(job.images).sum()):
        text = f"{count:,} of these examples trained the model, so the figures are too high."
        yield Finding("training_images", text, Severity.BLOCKING)


def refuse_misfits(job: Job) -> None:
    """Refuses settings that do not go with each other, or with the examples."""
    if "l2" in job.config.threats and job.threat.norm != "l2":
        raise UserError("The threat l2 needs a budget in that norm: give --norm=l2 and --epsilon.")
    for name in job.config.curves:
        check_choice("curves", name, job.threat.budget_names)
        if name in BUDGETS and name not in ("epsilon", "rotation") and not job.threat.budget(name):
            raise UserError(f"A curve of {name} needs a limit above zero: give --{BUDGETS[name]}.")
    proves_warps = job.config.certify and bool(set(job.config.threats) - set(NORMS))
    check_transforms(job.threat, as_unit(spool.read(job.images, slice(8))), proves_warps)
    if proves_warps:
        refuse_huge_limits(job.threat, job.images.shape[1:])


def refuse_other_shapes(job: Job, attacks: dict[str, Any]) -> None:
    """Refuses another tool's images unless they go with the examples."""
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
