"""Stop memory from growing when one process builds many models."""

import contextlib
import gc
from collections.abc import Iterator

import keras
from tensorflow.python.framework import ops


@contextlib.contextmanager
def releasing_graphs() -> Iterator[None]:
    """Frees the graphs that were traced inside. None of them may be differentiated afterwards."""
    # An all-reduce registers a custom gradient for good, and that holds its graph and its weights.
    registry = ops._gradient_registry._registry
    before = set(registry)
    try:
        yield
    finally:
        for name in set(registry) - before:
            if name.startswith("CustomGradient-"):
                del registry[name]
        keras.backend.clear_session()
        gc.collect()
