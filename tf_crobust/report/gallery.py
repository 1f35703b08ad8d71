"""The page's pictures of breaks, each with the changes that mattered."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crobust.evidence.curves import limits_of
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.evidence.witnesses import NO_NOISE
from tf_crobust.report import figures, words
from tf_crobust.results import Results
from tf_crobust.store import spool
from tf_crobust.threat import ThreatModel

_SHOWN, _NAMED = 6, 3
# Noise up to this size cannot be seen, so the changed image would look like the clean one again.
_INVISIBLE = 4.5 / 255


def gallery(found: Results, seen: set[bytes]) -> list[dict[str, Any]]:
    """A few breaks, of as many causes as there are. `seen` has the page's pictures so far."""
    items, causes = list(_breaks(found)), list[str]()
    for item in items:
        item["turn"] = causes.count(item["cause"])
        causes.append(item["cause"])
    shown: list[dict[str, Any]] = []
    for item in sorted(items, key=lambda item: item["turn"]):
        pictures = {item["clean"], item["changed"]}
        if len(shown) < _SHOWN and len(pictures - seen) == 2:
            seen |= pictures
            shown.append(item)
    return shown


def _breaks(found: Results) -> Iterator[dict[str, Any]]:
    names = [name for name in found.witnesses if f"{name}_clean" in found.exhibits]
    if not names:
        return
    name, threat = "standard" if "standard" in names else names[-1], found.threat
    for place, row in enumerate(found.exhibited(name)):
        parts = ("clean", "moved", "predicted", "confidence", "mattered")
        own = {
            p: found.exhibits[f"{name}_{p}"][place]
            for p in parts
            if f"{name}_{p}" in found.exhibits
        }
        example, transform, image = (spool.read(part, row) for part in found.witnesses[name])
        moved = own["moved"] if "moved" in own else reference_warp(own["clean"], transform, threat)
        noise, label = image - moved, found.verdicts["label"][example]
        largest = float(abs(noise).max())
        changes = _changes(threat, transform, noise * (largest > NO_NOISE), own.get("mattered"))
        is_unseen = not transform.any() and 0 < largest <= _INVISIBLE
        sure = [f"{share:.0%}" for share in own.get("confidence", ())] or ["", ""]
        is_tie = own["predicted"] == label
        named = [*changes.values()][:_NAMED]
        yield {
            "example": example,
            "clean": figures.picture(own["clean"]),
            "changed": figures.picture(0.5 + noise / (2 * largest) if is_unseen else image),
            "is_noise": is_unseen,
            "before": words.quoted(found, label),
            "after": "no clear class" if is_tie else words.quoted(found, own["predicted"]),
            "sure": sure,
            "cause": next(iter(changes), ""),
            "changes": "; ".join(named)
            + f"; and {len(changes) - _NAMED} more" * (len(changes) > _NAMED),
        }


def _changes(
    threat: ThreatModel, transform: np.ndarray, noise: np.ndarray, mattered: np.ndarray | None
) -> dict[str, str]:
    """A phrase for each change that mattered, or else that was made, the greatest first."""
    space, phrases, sizes = threat.space, {}, []
    shares = np.r_[noise.any(), abs(transform) / np.maximum(abs(space.ends).max(axis=0), 1e-9)]
    for name, columns in limits_of(threat).items():
        own = threat.in_words(transform * (columns[1:] | space.is_place))
        phrases[name] = (
            words.noise(threat.noise.size(noise), threat) if columns[0] else ", ".join(own)
        )
        sizes.append(shares[columns].max(initial=0))
    ranked = sorted(
        zip(sizes if mattered is None else mattered, phrases, strict=True), reverse=True
    )
    return {name: phrases[name] for weight, name in ranked if weight > 0}
