"""What a reader of the figures should know, for the terminal, JSON, page and gate alike."""

import dataclasses
import enum
from typing import Any


class Severity(enum.StrEnum):
    """A `note` says how the model was read, and a `warning` that a figure may mislead.

    The gate passes none of the figures that a `blocking` finding is about.
    """

    NOTE, WARNING, BLOCKING = "note", "warning", "blocking"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that an evaluation noticed.

    Args:
        kind: a short name, which stays the same when the wording changes.
        figures: those that it is about, under the names of their verdicts; all if it is empty.
    """

    kind: str
    text: str
    severity: Severity = Severity.WARNING
    figures: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{'Note' if self.severity is Severity.NOTE else 'Warning'}: {self.text}"

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Finding":
        """From what `dataclasses.asdict` gave."""
        severity, figures = Severity(record["severity"]), tuple(record["figures"])
        return cls(str(record["kind"]), str(record["text"]), severity, figures)


def note(kind: str, text: str) -> Finding:
    """A finding that casts no doubt on any figure."""
    return Finding(kind, text, Severity.NOTE)
