"""Share a kernel's rows among the cores of a CPU.

TensorFlow would share each op among them. The ops of a small batch are so short that the threads
then spend most of their time waiting for each other.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

Rows = dict[str, Any]
# These two optimisers take time, and save none.
_GRAPH_OPTIONS = {
    "optimizer_options": {"opt_level": "L0"},
    "rewrite_options": {"disable_tfg_optimizer": True},
}


def usable() -> int:
    """The cores that this process may run on, or fewer if TensorFlow's threads were limited."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = tf.config.threading.get_intra_op_parallelism_threads()
    return limit or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0) or allowed or 1


def on_all(kernel: Callable[..., Rows], by_rows: bool) -> Callable[..., Rows]:
    """The kernel as a function of arrays, with any number of rows.

    Args:
        by_rows: give each core a share of the rows, and not of each op.
    """
    shares, run = usable() if by_rows else 1, None
    threads = ThreadPoolExecutor(shares)

    def call(*arguments: Rows) -> Rows:
        nonlocal run
        flat = tf.nest.flatten(arguments)
        count = max(1, min(shares, len(flat[0]) // 2))
        # In the first call, threads would each optimise the graph, one after the other.
        mapped = threads.map if run and count > 1 else map
        run = run or _in_calling_thread(kernel, arguments, usable() // shares)
        results = list(mapped(run, *(np.array_split(rows, count) for rows in flat)))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    return call


def _in_calling_thread(kernel: Callable[..., Rows], like: Any, cores: int) -> Callable[..., Rows]:
    """The kernel as a function of flat arrays. Only a session can have threads of its own."""
    specs = [tf.TensorSpec([None, *rows.shape[1:]], rows.dtype) for rows in tf.nest.flatten(like)]
    function = tf.function(
        lambda *flat: kernel(*tf.nest.pack_sequence_as(like, flat)), autograph=False
    ).get_concrete_function(*specs)
    if function.captured_inputs:  # Such as variables, which a session cannot see.
        return function
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=cores,
        inter_op_parallelism_threads=-1,
        graph_options=_GRAPH_OPTIONS,
    )
    session = tf.compat.v1.Session(graph=function.graph, config=config)
    names = [tensor.name for tensor in function.inputs]
    return lambda *flat: session.run(
        function.structured_outputs, dict(zip(names, flat, strict=True))
    )
