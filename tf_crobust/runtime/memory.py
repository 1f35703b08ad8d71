"""Measure memory, and stop it from growing when one process builds many models."""

import contextlib
import gc
import sys
from collections.abc import Iterator

import keras
import tensorflow as tf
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


def peaks() -> dict[str, int]:
    """The most bytes that this process has held so far, on the host and on each GPU."""
    found = {}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        found["the host's"] = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for gpu in tf.config.list_logical_devices("GPU"):
        found[gpu.name.removeprefix("/device:")] = tf.config.experimental.get_memory_info(gpu.name)[
            "peak"
        ]
    return found
