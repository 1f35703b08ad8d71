"""What the prover found for a set of examples, and the arrays that hold it."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.prover.attempt import Attempt, ProofStatus
from tf_crobust.proofs.rounding import Slack
from tf_crobust.threat import NORMS, Threat, ThreatModel

# The union needs no proof of its own: it holds where both of its parts do.
SEARCHED = (*NORMS, "composition", "rt")
# For each field of an attempt that varies in length: the arrays of all and of their ends.
JOINED = {"tree": ("nodes", "ends"), "boxes": ("boxes", "boxends"), "noise": ("noise", "noiseends")}


def claim_of(threat: Threat, image: np.ndarray, label: int, budgets: ThreatModel) -> Claim:
    """Noise alone and warps alone are the composition with the other part at zero."""
    space = (budgets if threat.contains(Threat.RT) else ThreatModel(0, 0, 0)).space
    epsilon = budgets.epsilon * threat.contains(Threat.NOISE)
    norm = budgets.norm if epsilon else "linf"
    return Claim(image, int(label), space, epsilon, budgets.fill, norm)


def searches_for(threats: Collection[str], norm: str = "linf") -> list[str]:
    """The searches that these threats need, in the order in which they run."""
    needed = {part for name in threats for part in Threat.named(name).parts}
    return [name for name in (norm, "composition", "rt") if Threat.named(name) in needed]


@dataclasses.dataclass(frozen=True)
class Proofs:
    """For each threat that was searched, the attempt on each example.

    proofs.proved["composition"].mean()

    Args:
        slack: how much of float32's rounding they allow for.
    """

    attempts: dict[str, list[Attempt]]
    slack: Slack = Slack.WORST_CASE

    @classmethod
    def joined(cls, parts: Sequence["Proofs"]) -> "Proofs | None":
        """Joins the proofs of consecutive examples. None if there are no parts."""
        if not parts:
            return None
        return cls({n: [a for part in parts for a in part.attempts[n]] for n in parts[0].attempts})

    @property
    def outcomes(self) -> dict[str, np.ndarray]:
        """How each search ended, as values of `ProofStatus`."""
        return {n: np.array([a.outcome for a in row], np.uint8) for n, row in self.attempts.items()}

    @property
    def cells(self) -> dict[str, np.ndarray]:
        """What each search cost."""
        return {name: np.array([a.cells for a in row]) for name, row in self.attempts.items()}

    @property
    def transforms(self) -> dict[str, np.ndarray]:
        """The worst transform of each failed search, or zeros, in as many columns as any has."""
        rows = {name: [a.transform for a in row] for name, row in self.attempts.items()}
        width = max(len(transform) for row in rows.values() for transform in row)
        return {
            name: np.array([np.pad(transform, (0, width - len(transform))) for transform in row])
            for name, row in rows.items()
        }

    @property
    def proved(self) -> dict[str, np.ndarray]:
        """For each threat, whether each example is proved robust."""
        proved = {name: ends == ProofStatus.PROVED for name, ends in self.outcomes.items()}
        if "rt" in proved and (norm := next((name for name in NORMS if name in proved), None)):
            proved["union"] = proved[norm] & proved["rt"]
        order = (*NORMS, "rt", "union", "composition")
        return {name: proved[name] for name in order if name in proved}

    def without_noise(self) -> "Proofs":
        """Once the attack has tried that noise, its witnesses hold all that matters of it."""
        none = Attempt(ProofStatus.NOT_TRIED).noise
        rows = {n: [a._replace(noise=none) for a in row] for n, row in self.attempts.items()}
        return Proofs(rows, self.slack)

    def as_arrays(self) -> dict[str, np.ndarray]:
        """The arrays of `proofs.npz`. Trees are joined end to end."""
        arrays, outcomes, cells, transforms = {}, self.outcomes, self.cells, self.transforms
        for name, attempts in self.attempts.items():
            arrays[f"{name}_outcome"], arrays[f"{name}_cells"] = outcomes[name], cells[name]
            arrays[f"{name}_transform"] = transforms[name]
            for field, (joined, ends) in JOINED.items():
                parts = [getattr(attempt, field) for attempt in attempts]
                if field == "noise" and not any(map(len, parts)):  # As in all finished results.
                    continue
                arrays[f"{name}_{joined}"] = np.concatenate(parts)
                arrays[f"{name}_{ends}"] = np.cumsum([len(part) for part in parts])
        return arrays | {"slack": np.array(self.slack, np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Proofs":
        """The inverse of `as_arrays`."""

        def attempts(name: str) -> list[Attempt]:
            parts = {
                field: np.split(arrays[f"{name}_{joined}"], arrays[f"{name}_{ends}"][:-1])
                for field, (joined, ends) in JOINED.items()
                if field != "noise" or f"{name}_{joined}" in arrays
            }
            ends, cells, ats = (arrays[f"{name}_{n}"] for n in ("outcome", "cells", "transform"))
            rows = zip(map(ProofStatus, ends), cells.tolist(), ats, *parts.values(), strict=True)
            return [
                Attempt(end, spent, transform=at, **dict(zip(parts, own, strict=True)))
                for end, spent, at, *own in rows
            ]

        found = {name: attempts(name) for name in SEARCHED if f"{name}_outcome" in arrays}
        return cls(found, Slack(int(arrays["slack"])))
