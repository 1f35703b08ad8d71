"""Findings that follow from how hard an evaluation searched. They are worked out, never read."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from tf_crobust.config import ATTACK_VERSION
from tf_crobust.findings import Finding, Severity
from tf_crobust.threat import Threat

KINDS = ("weak_attacks", "low_effort", "older_attacks")


def of_search(
    settings: dict[str, Any], version: int, searched: Collection[str]
) -> Iterator[Finding]:
    """For results with these settings, and with a figure for each of the `searched` threats."""
    is_standard = any(name.startswith("standard") for name in settings["attacks"])
    asked = [Threat.named(name) for name in settings["threats"] if is_standard]
    asked += [Threat.NOISE if name == "epsilon" else Threat.RT for name in settings["curves"]]
    covered = {part for threat in asked for part in threat.parts}
    if weak := [name for name in searched if not covered >= set(Threat.named(name).parts)]:
        yield Finding(
            "weak_attacks",
            f"Only the named attacks searched {', '.join(weak)}. The default, standard, may find "
            "far lower figures.",
            Severity.BLOCKING,
            tuple(f"robust_{name}" for name in weak),
        )
    is_scaled = any(not re.fullmatch(r"pgd(_.*)?|rt|none", name) for name in settings["attacks"])
    if (effort := settings["effort"]) < 1 and (is_scaled or settings["curves"]):
        yield Finding(
            "low_effort",
            f"The attacks ran at {effort:.0%} of their usual effort: the figures may be too high.",
        )
    if version < ATTACK_VERSION:
        yield Finding("older_attacks", older_attacks(version))


def older_attacks(version: int | None) -> str:
    """The warning that goes with figures from an earlier version of the attacks."""
    which = "an earlier version" if version is None else f"version {version}"
    return (
        f"These figures are from {which} of the attacks. Version {ATTACK_VERSION} may find lower "
        "ones: measure again in a new folder before you compare."
    )
