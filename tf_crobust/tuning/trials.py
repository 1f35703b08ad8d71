"""What a trial tried and scored. A search resumes from these records, not from keras-tuner's."""

import dataclasses
import re

from tf_crobust.config import ATTACK_VERSION
from tf_crobust.results.search import older_attacks
from tf_crobust.store import files, records
from tf_crobust.store.ownership import OwnedFolder

FOLDER = "trials"
DIVERGED_SCORE = -1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The values that a trial tries."""

    beta: float
    learning_rate: float
    epochs: int

    def folder(self, search_dir: files.PathLike) -> str:
        """Its folder, which trials that differ only in their epochs share."""
        return files.join(search_dir, FOLDER, f"beta-{self.beta:g}-rate-{self.learning_rate:g}")

    def record_path(self, search_dir: files.PathLike) -> str:
        """Where its score is kept."""
        return files.join(self.folder(search_dir), f"epoch-{self.epochs}.json")


@dataclasses.dataclass(frozen=True)
class Trial(Candidate):
    """A candidate that has been trained and scored.

    Args:
        score: the robust accuracy; or, if the clean accuracy is too low, minus its shortfall.
        attack_version: of the attacks that scored it; None if it was not recorded.
    """

    status: str
    score: float
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    attack_version: int | None = ATTACK_VERSION

    @property
    def has_model(self) -> bool:
        """Whether its training gave a model to score."""
        return self.status not in ("diverged", "no_gain")

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier version of the attacks scored it."""
        return self.has_model and self.attack_version != ATTACK_VERSION

    @property
    def caution(self) -> str:
        """The warning that goes with an outdated score."""
        return older_attacks(self.attack_version)

    def save(self, search_dir: files.PathLike) -> None:
        """Writes its record."""
        name = self.record_path("").lstrip("/")
        OwnedFolder(search_dir).write_json(name, {"format": 1, **dataclasses.asdict(self)})


def read(path: str) -> Trial | None:
    """A trial's record; None if it has none yet."""
    if not files.exists(path):
        return None
    with records.naming_damage(path):
        return records.pick(Trial, records.read(path))


def read_all(search_dir: files.PathLike) -> list[Trial]:
    """Every finished trial of a search."""
    root = files.join(search_dir, FOLDER)
    found = [
        read(files.join(root, run, name))
        for run in files.names_in(root)
        for name in files.names_in(files.join(root, run))
        if re.fullmatch(r"epoch-\d+\.json", name)
    ]
    return sorted(filter(None, found), key=lambda t: (t.beta, t.learning_rate, t.epochs))
