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
# Every op runs in the calling thread. The two optimisers that are off take time, and save none.
_CONFIG = tf.compat.v1.ConfigProto(
    intra_op_parallelism_threads=1,
    inter_op_parallelism_threads=-1,
    graph_options={
        "optimizer_options": {"opt_level": "L0"},
        "rewrite_options": {"disable_tfg_optimizer": True},
    },
)


def usable() -> int:
    """The cores that this process may run on, or fewer if TensorFlow's threads were limited."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = tf.config.threading.get_intra_op_parallelism_threads()
    return limit or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0) or allowed or 1


def shared(kernel: Callable[..., Rows], cores: int) -> Callable[..., Rows]:
    """The kernel with an equal share of its rows on each core. Its shapes must not change."""
    threads, run = ThreadPoolExecutor(cores), None

    def call(*arguments: Rows) -> Rows:
        nonlocal run
        parts = [np.split(np.asarray(rows), cores) for rows in tf.nest.flatten(arguments)]
        shares = list(zip(*parts, strict=True))
        if not run:
            run = _in_calling_thread(kernel, tf.nest.pack_sequence_as(arguments, shares[0]))
            run(*shares[0])  # Or else each thread would optimise the graph, one after the other.
        results = list(threads.map(lambda share: run(*share), shares))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    return call


def _in_calling_thread(kernel: Callable[..., Rows], like: Any) -> Callable[..., Rows]:
    """The kernel as a function of flat arrays. Only a session can have threads of its own."""
    function = tf.function(
        lambda *flat: kernel(*tf.nest.pack_sequence_as(like, flat)), autograph=False
    ).get_concrete_function(*(tf.TensorSpec(a.shape, a.dtype) for a in tf.nest.flatten(like)))
    if function.captured_inputs:  # Such as variables, which a session cannot see.
        return function
    session = tf.compat.v1.Session(graph=function.graph, config=_CONFIG)
    names = [tensor.name for tensor in function.inputs]
    return lambda *flat: session.run(
        function.structured_outputs, dict(zip(names, flat, strict=True))
    )
