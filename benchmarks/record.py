"""Keep a benchmark's figures on disk as they arrive, so that a long one can be resumed."""

import json
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


class Record:
    """Named measurements in one JSON file. One that is already there is not taken again."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        machine = {"machine": {"arch": platform.machine(), "cores": os.cpu_count()}}
        self.figures: dict[str, Any] = (
            json.loads(self.path.read_text()) if self.path.exists() else machine
        )

    def measure(self, name: str, measurement: Callable[[], Any]) -> Any:
        if name not in self.figures:
            self.figures[name] = measurement()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".tmp")
            draft.write_text(json.dumps(self.figures, indent=1) + "\n")
            draft.replace(self.path)
        print(name, json.dumps(self.figures[name])[:300], flush=True)
        return self.figures[name]
