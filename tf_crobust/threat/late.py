"""TensorFlow, imported when one of its names is first used."""

import importlib
from typing import Any


class _TensorFlow:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlow()
Tensor = Any
