"""The four threats, and which contains which."""

import enum


class Threat(enum.StrEnum):
    """Noise alone, a transform alone, either one, or a transform and then noise.

    Flags call noise `linf` in any norm. Results call it by its norm: see `ThreatModel.key`.
    """

    NOISE = "linf"
    RT = "rt"
    UNION = "union"
    COMPOSITION = "composition"

    @classmethod
    def named(cls, name: str) -> "Threat":
        """From a checked flag or a key of the results, where any other name is a norm's."""
        return cls(name) if name in THREATS else cls.NOISE

    @property
    def parts(self) -> tuple["Threat", ...]:
        """The threats whose searches together make a search of this one."""
        return (Threat.NOISE, Threat.RT) if self is Threat.UNION else (self,)

    def contains(self, other: "Threat") -> bool:
        """Whether this threat allows every image that the other does."""
        return self in (other, Threat.COMPOSITION) or other in self.parts


THREATS = tuple(threat.value for threat in Threat)
