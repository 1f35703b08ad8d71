"""Run a kernel at one batch size, on any number of rows and over the replicas of a strategy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def in_batches(
    kernel: Callable[..., Sequence[Any]],
    size: int,
    *arrays: np.ndarray,
    pad: bool = True,
    on_batch: Callable[[int], object] = lambda size: None,
) -> list[np.ndarray]:
    """The joined outputs of a kernel from row-aligned tensors to row-aligned tensors.

    Args:
        pad: fill the last batch up with repeats, so that one static shape serves.
        on_batch: told the size of each batch that runs, padding included.
    """
    parts = []
    for start in range(0, len(arrays[0]), size):
        real = min(size, len(arrays[0]) - start)
        rows = start + np.arange(size if pad else real) % real
        outputs = kernel(*(tf.constant(array[rows]) for array in arrays))
        parts.append([np.asarray(output)[:real] for output in outputs])
        on_batch(len(rows))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def spread(
    kernel: Callable[..., Any], strategy: tf.distribute.Strategy | None
) -> Callable[..., Any]:
    """The kernel with its rows shared among the replicas."""
    if strategy is None:
        return kernel

    def gathered(output: Any) -> tf.Tensor:
        if strategy.experimental_local_results(output)[0].dtype != tf.bool:
            return strategy.gather(output, axis=0)
        # Collective ops take no booleans.
        return strategy.gather(strategy.run(tf.cast, (output, tf.float32)), axis=0) > 0

    def run(*batch: Any) -> Any:
        def share(context: Any) -> Any:
            count, own = strategy.num_replicas_in_sync, context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda tensor: tf.split(tensor, count)[own], batch)

        local = strategy.experimental_distribute_values_from_function(share)
        return tf.nest.map_structure(gathered, strategy.run(kernel, local))

    return run


def traced(
    kernel: Callable[..., Any], xla: bool = False, static: bool = True
) -> Callable[..., Any]:
    """The kernel as a graph, traced once for each shape or, unless `static`, for all batch sizes.

    A plain `tf.function` would warn of retracing when it meets several shapes in a row.
    """
    function = tf.function(kernel, jit_compile=xla, autograph=False)
    graphs: dict[tuple[Any, ...], Any] = {}

    def call(*arguments: Any) -> Any:
        tensors = tf.nest.flatten(arguments)
        kinds = [(*tensor.shape[0 if static else 1 :], tensor.dtype) for tensor in tensors]
        key = (*kinds, *(tuple(part) for part in arguments if isinstance(part, dict)))
        if key not in graphs:
            specs = [tf.TensorSpec([None] * (not static) + [*k[:-1]], k[-1]) for k in kinds]
            graphs[key] = function.get_concrete_function(
                *tf.nest.pack_sequence_as(arguments, specs)
            )
        return graphs[key](*arguments)

    return call
