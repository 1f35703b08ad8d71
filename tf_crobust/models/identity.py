"""Fingerprints that tell whether stored work is that of the very model at hand."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import __version__
from tf_crobust.store import files

_LIBRARIES = f"{__version__}-{tf.__version__}-{keras.__version__}"
ROLES = ("model", "surrogate")


def graph_fingerprint(flat: Any | None) -> str | None:
    """A digest of all that a frozen graph computes, whatever its layers are called."""
    if flat is None:
        return None
    definition = flat.graph.as_graph_def()
    nodes = {node.name: node for node in definition.node}
    digests: dict[str, str] = {}
    waiting = [flat.outputs[0].op.name]
    while waiting:
        node = nodes[waiting[-1]]
        inputs = [name.partition(":")[::2] for name in node.input if not name.startswith("^")]
        if missing := [name for name, _ in inputs if name not in digests]:
            waiting += missing
            continue
        attributes = [
            key.encode() + node.attr[key].SerializeToString(deterministic=True)
            for key in sorted(node.attr)
            if not key.startswith("_")
        ]
        sources = [f"{digests[name]}:{output or 0}" for name, output in inputs]
        digests[waiting.pop()] = files.fingerprint(node.op, *attributes, *sources)
    # Loops and branches are named functions, whose bodies the nodes do not hold.
    uses_functions = any(
        attribute.HasField("func") or attribute.list.func
        for name in digests
        for attribute in nodes[name].attr.values()
    )
    bodies = definition.library.SerializeToString(deterministic=True) if uses_functions else b""
    kind = "with-loops" if uses_functions else "graph"
    return f"{kind}-{_LIBRARIES}:{files.fingerprint(digests[flat.outputs[0].op.name], bodies)}"


def same_model(stored: dict[str, Any], wanted: dict[str, Any], role: str) -> bool | None:
    """Whether two sets of fingerprints are of one model; None if they cannot tell.

    Files say everything. Weights or a sample of outputs do not, and need the graph. A run has both
    files and a graph, and the graph also matches it with results that know it by its weights.
    """
    marks, graphs = ((stored[key], wanted[key]) for key in (f"{role}_fingerprint", f"{role}_graph"))
    # Other libraries trace another graph from the same model, and a loop's name is arbitrary.
    is_traced_alike = {str(graph).split(":")[0] for graph in graphs} == {f"graph-{_LIBRARIES}"}
    if all(graphs) and (graphs[0] == graphs[1] or is_traced_alike):
        return bool(graphs[0] == graphs[1])
    if marks[0] != marks[1]:
        kinds = {str(mark).split(":")[0] for mark in marks}
        return None if all(graphs) and kinds == {"files", "weights"} else False
    return True if marks[0] is None or marks[0].startswith("files:") else None


def examples_fingerprint(images: np.ndarray, labels: np.ndarray | None) -> str:
    """A digest of the images, and of their labels if they came with any."""
    return files.fingerprint(images) if labels is None else files.fingerprint(images, labels)
