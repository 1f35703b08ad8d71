"""Plain sentences about results, for a reader who knows neither the paper nor this package."""

import os
from typing import Any

import numpy as np

from tf_crobust.config import HeldData
from tf_crobust.results import AT_RANDOM, Results
from tf_crobust.threat import NORMS, ThreatModel
from tf_crobust.threat.model import FAMILY_OF

THREAT_NAMES = {**NORMS, "rt": "RT", "union": "union", "composition": "composition"}
STABILITY = (
    "The images have no labels, so the figures are stability and not accuracy: the share of images "
    "on which the model keeps its own answer, right or wrong."
)
_TITLES = {
    "clean": "No attack",
    AT_RANDOM: "Random changes",
    **{norm: f"Noise ({symbol})" for norm, symbol in NORMS.items()},
    "rt": "Rotation and translation (RT)",
    "union": "Either one (union)",
    "composition": "Both at once (composition)",
}
_STAGES = {
    "grid": "Grid of rotations and shifts",
    "scan": "Scan of rotations and shifts",
    "rt": "Grid of rotations and shifts",
    "coarse_scan": "Coarse scan of rotations and shifts",
    "coarse_refined": "Between the coarse scan's points",
    "race": "Noise, briefly towards each class",
    "joint_race": "Transform and noise, briefly",
    "pull": "Noise that pulls the centre",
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
    "smallest": "The least budget that breaks",
    "given": "Images that were handed in",
    "standard": "The standard attack",
}
_GUIDES = {
    "transfer": "by the surrogate",
    "fitted": "by a fitted network",
    "rising": "towards a tie at 1",
    "falling": "towards a tie at 0",
}
_COMBINED = {
    "comp_rt": "around the worst warp",
    "comp_rt_kl": "around the worst warp by KL",
    "union_rt": "or else the grid",
}
_STAGES |= {
    f"{noise}_{suffix}": f"{_STAGES[noise]}, {how}"
    for noise in ("pgd", "aaa", "apgd", "square")
    for suffix, how in _COMBINED.items()
}
_STAGES |= {
    key: text
    for name, plain in _STAGES.items()
    for key, text in (
        *((f"{guide}_{name}", f"{plain}, {how}") for guide, how in _GUIDES.items()),
        (f"square_after_{name}", "Without gradients, where they failed"),
        (f"decisions_after_{name}", "By the answers alone (RayS)"),
    )
}


def threat(name: str, budgets: ThreatModel) -> str:
    """What the attacker may do."""
    limits = [(family, getattr(budgets, family.setting)) for family in budgets.built_in]
    is_rt = len(budgets.families) == 2
    moves = [
        family.wording.format(limit, percent=100 * limit)
        for family, limit in limits
        if limit or is_rt
    ]
    moves += [f"set {n} anywhere from {a:g} to {b:g}" for n, (a, b) in budgets.own_limits.items()]
    moves[0] = moves[0].replace(" it ", " the image ").replace(" its ", " the image's ")
    listed = " and ".join(filter(None, [", ".join(moves[:-1]), moves[-1]]))
    noun, verb = (
        ("a turn and a shift", "turns and shifts") if is_rt else ("a transform", "transforms")
    )
    return {
        "clean": "The images as they are.",
        budgets.norm: f"The attacker may {budgets.noise.wording.format(budgets.epsilon)}.",
        "rt": f"The attacker may {listed}.",
        "union": f"The attacker picks noise, or else {noun}, whichever works.",
        "composition": f"The attacker {verb} the image, and then adds the noise as well.",
    }[name]


def shown_threats(found: Results) -> list[str]:
    """The rows that results may have. Without labels, a clean figure would say nothing."""
    return ["clean"] * (found.measure == "accuracy") + list(THREAT_NAMES)


def title(name: str, budgets: ThreatModel) -> str:
    """The heading of a threat's figure."""
    return "Transforms (RT)" if name == "rt" and len(budgets.families) > 2 else _TITLES[name]


def transform(row: np.ndarray, budgets: ThreatModel) -> str:
    """One transform, in a few signs."""
    parts = ["{:+.0f}°, {:+.1f}, {:+.1f} px".format(*row)] * bool(row[:3].any())
    parts += budgets.in_words(np.r_[0, 0, 0, row[3:]])
    return ", ".join(parts) or "not moved"


def stage_name(name: str) -> str:
    """A stage or an attack, in words. One of a user's own keeps its name."""
    return _STAGES.get(name, name)


def stage(record: dict[str, Any], budgets: ThreatModel) -> str:
    """A row of the work done."""
    name, curve = stage_name(record["name"]), record.get("curve")
    if len(budgets.families) > 2:
        name = name.replace("rotations and shifts", "transforms")
    name += ", as an audit" * record.get("audit", False)
    return name + (f" ({curve.replace('_', ' ')})" if curve else "")


def curve(name: str, found: Results) -> str:
    """How much breaks a typical image, and what else the attacker had."""
    budgets, record = found.threat, found.curves[name]
    budget = "epsilon" if name == "epsilon_composition" else name
    what = {"epsilon": "noise", "translation": "shift"}.get(budget, budget)
    limit = amount(budget, budgets.budget(budget), budgets)
    if "median" not in record:
        finding = f"The {what} falls from {limit}"
    elif record["median"] is None:
        finding = f"Most correct images withstand the whole {what} of {limit}"
    elif not record["median"]:
        finding = f"Half of the correct images break with no {what} at all"
    else:
        typical = amount(budget, record["median"], budgets)
        finding = f"A {what} of {typical} breaks half of the correct images"
    finding = finding.replace("A noise", "Noise")
    if found.measure == "stability":
        finding = finding.replace("correct ", "")
    return f"{finding}, {alongside(name, budgets)}."


def alongside(name: str, budgets: ThreatModel) -> str:
    """What stays whole while a curve lowers its budget."""
    others = [
        f"{'shifts' if other == 'translation' else other} up to {amount(other, limit, budgets)}"
        for other in budgets.budget_names
        if other not in (name, "epsilon") and (limit := budgets.budget(other))
    ]
    if name == "epsilon" or not others:
        return "with nothing else on"
    return f"with {' and '.join(others)} on" + (", and no noise" * (name != "epsilon_composition"))


def amount(budget: str, value: float, budgets: ThreatModel) -> str:
    """A value of a budget, with its unit."""
    if budget == "epsilon":
        return f"ε = {value:.3g}" + f" ({255 * value:.3g}/255)" * (budgets.norm == "linf")
    return f"{value:.3g}" if budget in budgets.own_limits else FAMILY_OF[budget].amount(value)


def data(found: Results) -> str:
    """Which examples were measured."""
    count, origin = f"{found.num_examples:,}", found.settings["data"] or {}
    dataset = (origin.get("source") or {}).get("dataset")
    if not dataset or HeldData.NAME.fullmatch(dataset):
        return f"{count} images, handed over in Python"
    how = {"indices": "chosen", "spread": "evenly spaced"}.get(
        sample := origin.get("sample", ""), sample
    )
    which = f"{count} {how}" if how else f"The first {count}"
    split = "" if found.measure == "stability" else f"{origin['split']} "
    return f"{which} {split}images of {os.path.basename(dataset)}"


def budgets(threat: ThreatModel) -> str:
    """All the limits, in one line."""
    rotation, shift, *others = threat.summaries
    return (
        f"Noise of {NORMS[threat.norm]} size up to ε = {threat.epsilon:.4g}, rotation up to "
        f"{rotation}, shifts up to {shift}, {', '.join(others)}"
    )
