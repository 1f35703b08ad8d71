"""Keep the module names of earlier releases importable, as the very modules that they became."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_RUNTIME = ("compat", "hardware", "interrupts", "memory", "progress", "steps", "thin_convolution")
NEW_NAMES = {
    **{name: f"runtime.{name}" for name in _RUNTIME},
    **{f"evaluation.{name}": f"models.{name}" for name in ("adapter", "classifier", "graphs")},
    "evaluation.loading": "models.loading",
    "evaluation.membership": "attacks.membership",
    "files": "store.files",
    "folders": "store.jobs",
    "saving": "store.saving",
    "stability": "results.stability",
    "demo": "study.demo",
}


class MovedModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        """Claims the old names, and no others."""
        package, _dot, inner = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and inner in NEW_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python, as the module is replaced at once."""

    def exec_module(self, module: ModuleType) -> None:
        """Puts the new module under the old name."""
        new_name = NEW_NAMES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{new_name}")
