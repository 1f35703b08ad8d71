"""How hard an evaluation searched, and the findings that follow from that alone."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from tf_crobust.config import ATTACK_VERSION, AttackConfig
from tf_crobust.findings import Finding, Severity
from tf_crobust.settings import declared
from tf_crobust.store import files, legacy
from tf_crobust.threat import Threat

KINDS = ("weak_attacks", "low_effort", "older_attacks")
_DEFAULTS = {field.name: field.default for field, it in declared(AttackConfig) if it.defines_search}


def described(settings: dict[str, Any], version: int) -> dict[str, str]:
    """Entries that are equal for evaluations that searched equally hard."""
    values = {name: settings[name] for name in (*_DEFAULTS, "own_attacks", "threshold")}
    values |= {name: sorted(values[name]) for name in ("attacks", "threats")}
    values["use of a surrogate"] = settings["surrogate"] is not None
    values["version of the attacks"] = version
    return {name: json.dumps(value, sort_keys=True) for name, value in values.items()}


def fingerprint(settings: dict[str, Any], version: int) -> str:
    """A digest of the budgets and the search, which witnesses cannot confirm."""
    # Defaults are left out, so that a new setting does not change the digests of stored results.
    entries = described(settings, version).items()
    given = {name: text for name, text in entries if text != json.dumps(_DEFAULTS.get(name))}
    digest = files.fingerprint(json.dumps([settings["threat"], given], sort_keys=True))
    return legacy.search_fingerprint(settings, version) or digest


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
