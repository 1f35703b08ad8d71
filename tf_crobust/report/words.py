"""Plain sentences about results, for a reader who knows neither the paper nor this package."""

import os
import re
from typing import Any

from tf_crobust.results import Results
from tf_crobust.threat import NORMS, ThreatModel

THREAT_NAMES = {**NORMS, "rt": "RT", "union": "union", "composition": "composition"}
THREAT_TITLES = {
    "clean": "No attack",
    **{norm: f"Noise ({symbol})" for norm, symbol in NORMS.items()},
    "rt": "Rotation and translation (RT)",
    "union": "Either one (union)",
    "composition": "Both at once (composition)",
}
_STAGES = {
    "grid": "Grid of rotations and shifts",
    "scan": "Scan of rotations and shifts",
    "shifts": "Shifts alone",
    "rt_refined": "Between the scan's points",
    "bounds_for_rt": "Bounds over transforms",
    "bounds_for_composition": "Bounds over transforms and noise",
    "fitting": "Fitting a network to the model",
    "restarts": "Noise, from many starts",
    "joint_restarts": "Transform and noise, from many starts",
    "warp_at_failed_proof": "The transform where a bound failed",
    "noise_at_failed_proof": "Noise, where a bound failed",
    "joint": "Transform and noise together",
    "joint_from_grey": "Transform and noise, from grey",
    "pgd": "Noise by PGD",
    "aaa": "Noise by Adaptive AutoAttack",
    "apgd": "Noise by APGD",
    "square": "Noise without gradients (Square)",
    "square_brief": "Noise without gradients, briefly",
    "given": "Images that were handed in",
    "standard": "The standard attack",
}
_GUIDES = {
    "transfer": "by the surrogate",
    "fitted": "by a fitted network",
    "rising": "towards a tie at 1",
    "falling": "towards a tie at 0",
}


def threat(name: str, budgets: ThreatModel) -> str:
    """What the attacker may do."""
    noise = f"change every pixel by up to {budgets.epsilon:.3g}, where black is 0 and white is 1"
    if budgets.norm != "linf":
        noise = (
            f"add noise of Euclidean length up to {budgets.epsilon:.3g}, with pixels from 0 to 1"
        )
    return {
        "clean": "The images as they are.",
        budgets.norm: f"The attacker may {noise}.",
        "rt": f"The attacker may turn the image by up to {budgets.max_rotation:g}° and shift it "
        f"by up to {budgets.max_translation:g} pixels each way.",
        "union": "The attacker picks noise, or else a turn and a shift, whichever works.",
        "composition": "The attacker turns and shifts the image, and then adds the noise as well.",
    }[name]


def stage_name(name: str) -> str:
    """A stage or an attack, in words. One of a user's own keeps its name."""
    guide, _, guided = name.partition("_")
    if guide in _GUIDES and guided:
        return f"{stage_name(guided)}, {_GUIDES[guide]}"
    if name.startswith("decisions_after_"):
        return "By the answers alone (RayS)"
    if name.startswith("square_after_"):
        return "Without gradients, where they failed"
    if parts := re.fullmatch(r"(pgd|aaa|apgd|square)_(comp|union)_rt(_kl)?", name):
        how = "around the worst warp" if parts[2] == "comp" else "or else the grid"
        return f"{_STAGES[parts[1]]}, {how}" + " by KL" * bool(parts[3])
    return _STAGES.get("grid" if name == "rt" else name, name)


def stage(record: dict[str, Any]) -> str:
    """A row of the work done."""
    curve, _, percent = record.get("curve", "").rpartition("_")
    budget = "the rotation" if curve == "rotation" else "ε"
    return stage_name(record["name"]) + (f", at {percent}% of {budget}" if curve else "")


def data(found: Results) -> str:
    """Which examples were measured."""
    count, origin = f"{found.num_examples:,}", found.settings["data"] or {}
    if not (dataset := (origin.get("source") or {}).get("dataset")):
        return f"{count} images, handed over in Python"
    which = {"random": f"{count} random", "indices": f"{count} chosen"}.get(
        origin.get("sample", ""), f"The first {count}"
    )
    return f"{which} {origin['split']} images of {os.path.basename(dataset)}"


def budgets(threat: ThreatModel) -> str:
    """All the limits, in one line."""
    return (
        f"Noise of {NORMS[threat.norm]} size up to ε = {threat.epsilon:.4g}, rotation up to "
        f"±{threat.max_rotation:g}°, shifts up to ±{threat.max_translation:g} px, "
        f"fill {threat.fill:g}"
    )
