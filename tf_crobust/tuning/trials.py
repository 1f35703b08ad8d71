"""What a trial tried and scored. A search resumes from these records, not from keras-tuner's."""

import dataclasses

from tf_crobust import files

FOLDER = "trials"
DIVERGED_SCORE = -1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    beta: float
    learning_rate: float
    epochs: int

    def folder(self, search_dir: files.PathLike) -> str:
        """Trials that differ only in their epochs continue one run."""
        return files.join(search_dir, FOLDER, f"beta-{self.beta:g}-rate-{self.learning_rate:g}")

    def record_path(self, search_dir: files.PathLike) -> str:
        return files.join(self.folder(search_dir), f"epoch-{self.epochs}.json")


@dataclasses.dataclass(frozen=True)
class Trial(Candidate):
    """`score` is the robust accuracy, or below the floor the clean accuracy less the floor."""

    status: str
    score: float
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)

    def save(self, search_dir: files.PathLike) -> None:
        files.write_json(self.record_path(search_dir), {"format": 1, **dataclasses.asdict(self)})


def read(path: str) -> Trial | None:
    if not files.gfile.exists(path):
        return None
    return Trial(**{key: value for key, value in files.read_json(path).items() if key != "format"})


def read_all(search_dir: files.PathLike) -> list[Trial]:
    root = files.join(search_dir, FOLDER)
    found = [
        read(files.join(root, run, name))
        for run in files.names_in(root)
        for name in files.names_in(files.join(root, run))
        if name.startswith("epoch-")
    ]
    return sorted(filter(None, found), key=lambda t: (t.beta, t.learning_rate, t.epochs))
