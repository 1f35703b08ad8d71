"""Plain sentences about results, for a reader who knows neither the paper nor this package."""

import math
import os
from collections.abc import Sequence
from typing import Any

from tf_crobust.config import HeldData
from tf_crobust.evidence.curves import limits_of
from tf_crobust.results import AT_RANDOM, Results
from tf_crobust.threat import NORMS, ThreatModel
from tf_crobust.threat.model import FAMILY_OF

THREAT_NAMES = {**NORMS, "rt": "RT", "union": "union", "composition": "composition"}
STABILITY = (
    "The images have no labels, so the figures are stability and not accuracy: the share of images "
    "on which the model keeps its own answer, right or wrong."
)
_MOST_LISTED, _LONG_NAME = 4, 20
_FILLS = {
    0: "black outside the frame",
    1: "white outside the frame",
    "reflect": "the picture mirrored at its edges",
    "edge": "the picture's edges drawn out",
}
_TITLES = {
    "clean": "No change",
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
    "corner_of_failed_proof": "The corner of a bound that failed",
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


def threat(name: str, found: Results) -> str:
    """What a figure is under."""
    budgets, draws = found.threat, found.random["draws"] if found.random else 0
    limits = [(family, getattr(budgets, family.setting)) for family in budgets.built_in]
    moves = [family.wording.format(v, percent=100 * v) for family, v in limits if v]
    moves += [f"set {n} anywhere from {a:g} to {b:g}" for n, (a, b) in budgets.own_limits.items()]
    if len(moves) > _MOST_LISTED:
        moves = ["combine all the changes other than noise, within the limits"]
    moves = moves or ["do nothing"]
    moves[0] = moves[0].replace(" it ", " the image ").replace(" its ", " the image's ")
    is_rt = len(budgets.families) == 2
    what, verb = (
        ("a turn and a shift", "turns and shifts") if is_rt else ("the other changes", "changes")
    )
    return {
        "clean": "The images as they are.",
        AT_RANDOM: "All the changes at once, each drawn evenly within its limit, "
        f"{ {1: 'once', 2: 'twice'}.get(draws, f'{draws:,} times') } for each image.",
        budgets.norm: f"The attacker may add {limit('epsilon', budgets)}, in any pattern.",
        "rt": f"The attacker may {listed(moves)}.",
        "union": f"The attacker picks noise, or else {what}, whichever works.",
        "composition": f"The attacker {verb} the image, and then adds the noise as well.",
    }[name]


def listed(items: Sequence[str], last: str = "and") -> str:
    """As in "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def share(fraction: float) -> str:
    """In whole percent, with more digits where that would read as none or as all."""
    nearest = round(min(fraction, 1 - fraction), 9)
    digits = 0 if not 0 < nearest < 0.1 else max(1, math.ceil(-math.log10(100 * nearest)))
    return f"{100 * fraction:.{digits}f}".removesuffix(".0") + "%"


def quoted(found: Results, label: int) -> str:
    """A class within a sentence. Of a long list of synonyms, as in ImageNet, the first will do."""
    if not found.class_names:
        return f"class {label}"
    name = found.class_name(label)
    return f"“{name.split(', ')[0] if len(name) > _LONG_NAME else name}”"


def noun(name: str, budgets: ThreatModel) -> str:
    """What people call the change that has this limit."""
    if name in budgets.own_limits:
        return name
    return "noise" if name == "epsilon" else FAMILY_OF[name].noun


def noise(size: float, budgets: ThreatModel, how: str = "of") -> str:
    """Noise of that size, in the levels of a picture file where the norm allows."""
    if budgets.norm != "linf":
        return f"noise {how} {size:.3g} in Euclidean length"
    levels = f"{255 * size:.3g}"
    return f"noise {how} {levels} level{'s' * (levels != '1')} in 255"


def limit(name: str, budgets: ThreatModel) -> str:
    """One limit in people's units, such as "blur up to 1 px"."""
    if name in budgets.own_limits:
        return "{} from {:g} to {:g}".format(name, *budgets.own_limits[name])
    if name == "epsilon":
        return noise(budgets.epsilon, budgets, "up to")
    family, value = FAMILY_OF[name], getattr(budgets, FAMILY_OF[name].setting)
    if family.is_signed:
        return f"{family.noun} up to {family.amount(value)}"
    return family.summary.format(value, percent=100 * value)


def rules(found: Results) -> dict[str, str]:
    """By its title, each thing that was said of how the model decides and of what counts."""
    stated = {}
    if level := found.settings["threshold"]:
        stated["Threshold"] = f"The answer is {quoted(found, 1)} above a probability of {level:.7g}"
    mistakes = [
        f"{'any other class' if true is None else quoted(found, true)} is taken for "
        f"{'any other class' if answer is None else quoted(found, answer)}"
        for true, answer in found.criterion.mistakes
    ]
    return stated | (
        {"Mistakes": f"It counts only if {listed(mistakes, 'or')}"} if mistakes else {}
    )


def shown_threats(found: Results) -> list[str]:
    """The rows that results may have. Without labels, a clean figure would say nothing."""
    return ["clean"] * (found.measure == "accuracy") + [AT_RANDOM, *THREAT_NAMES]


def title(name: str, budgets: ThreatModel) -> str:
    """The heading of a threat's figure."""
    return "Transforms (RT)" if name == "rt" and len(budgets.families) > 2 else _TITLES[name]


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
    what = noun(budget, budgets)
    if "median" not in record:
        finding = f"The {what} falls from {amount(budget, budgets.budget(budget), budgets)}"
    elif record["median"] is None:
        finding = f"Most correct images withstand {limit(budget, budgets)}"
    elif not record["median"]:
        finding = f"Half of the correct images break with no {what} at all"
    else:
        typical = amount(budget, record["median"], budgets)
        finding = f"{what[0].upper()}{what[1:]} of {typical} breaks half of the correct images"
    if found.measure == "stability":
        finding = finding.replace("correct ", "")
    return f"{finding}, {alongside(name, budgets)}."


def alongside(name: str, budgets: ThreatModel) -> str:
    """What stays whole while a curve lowers its budget."""
    others = [
        limit(other, budgets) for other in limits_of(budgets) if other not in (name, "epsilon")
    ]
    if name == "epsilon" or not others:
        return "with nothing else on"
    others = others if len(others) <= 2 else ["the other changes"]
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
    """All the limits in people's units, and what lies outside the frame if that can show."""
    names, space = [*limits_of(threat)], threat.space
    limits = [limit(n, threat) + f" (ε = {threat.epsilon:.3g})" * (n == "epsilon") for n in names]
    text = listed(limits) or "no change at all"
    if space.radius[space.is_geometric].any():
        text += (
            f", with {_FILLS.get(threat.fill) or f'a grey of {threat.fill:g} outside the frame'}"
        )
    return text[0].upper() + text[1:]
