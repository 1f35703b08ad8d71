"""Run a kernel on any number of rows, at a few fixed batch sizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Kernel = Callable[..., Sequence[tf.Tensor]]
_SIZES = 5


def ladder(batch_size: int, replicas: int = 1) -> list[int]:
    """The batch size and its halvings, each a multiple of the replicas, smallest first."""
    return sorted({replicas * max(1, (batch_size // replicas) >> half) for half in range(_SIZES)})


def cuts(rows: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(first row, batch size) for each batch. Only the last one is padded."""
    start = 0
    while (left := rows - start) > 0:
        above = next((size for size in sizes if size >= left), None)
        below = [size for size in sizes if size <= left]
        size = above if above and (not below or 4 * left > 3 * above) else below[-1]
        yield start, size
        start += size


class Batched:
    """A kernel from row-aligned tensors to row-aligned tensors, as a function of NumPy arrays.

    Args:
        sizes: the batch sizes to use, over all replicas.
        on_batch: told the size of each batch that runs, padding included.
    """

    def __init__(
        self,
        kernel: Kernel,
        sizes: Sequence[int],
        strategy: tf.distribute.Strategy | None = None,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._kernel, self._sizes, self._on_batch = kernel, sizes, on_batch
        self._strategy = strategy
        self.compiled: Any = kernel if strategy is None else tf.function(self._spread)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        rows, parts = len(arrays[0]), []
        for start, size in cuts(rows, self._sizes):
            real = min(size, rows - start)
            taken: Any = slice(start, start + size)
            if real < size:
                taken = start + np.arange(size) % real
            outputs = self.compiled(*(tf.constant(array[taken]) for array in arrays))
            parts.append([output.numpy()[:real] for output in outputs])
            self._on_batch(size)
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _spread(self, *batch: tf.Tensor) -> list[tf.Tensor]:
        strategy = self._strategy
        assert strategy is not None
        shares = [tf.split(tensor, strategy.num_replicas_in_sync) for tensor in batch]
        local = strategy.experimental_distribute_values_from_function(
            lambda context: tuple(share[context.replica_id_in_sync_group] for share in shares)
        )
        return [strategy.gather(output, axis=0) for output in strategy.run(self._kernel, local)]
