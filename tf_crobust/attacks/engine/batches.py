"""Two ways to hold the slots of a pool between calls: on a device, or on the host."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.slots import Tensors
from tf_crobust.runtime import steps
from tf_crobust.runtime.batching import traced

Arrays = dict[str, np.ndarray]
Reader = Callable[[str], np.ndarray]


class _Batch(abc.ABC):
    """The inputs and the state of the slots.

    Args:
        inputs_of: the inputs of the slots that these candidates fill.
        begin: their first state.
        advance: their state after a call.
    """

    def __init__(
        self,
        inputs_of: Callable[[np.ndarray], Arrays],
        begin: Callable[..., Tensors],
        advance: Callable[..., Tensors],
    ) -> None:
        self._inputs_of, self._begin, self._advance = inputs_of, begin, advance
        self._inputs: dict[str, Any] = {}
        self._state: dict[str, Any] = {}

    @abc.abstractmethod
    def fill(self, held: np.ndarray, filled: np.ndarray) -> None:
        """Begins afresh in the `filled` slots. `held` is the candidate in each slot."""

    @abc.abstractmethod
    def step(self, busy: np.ndarray) -> tuple[int, Reader]:
        """Makes a call. Returns how many rows it ran, and the state of the busy slots."""


class StaticBatch(_Batch):
    """The state stays on the device, and a call steps every slot, so that one shape serves."""

    def fill(self, held: np.ndarray, filled: np.ndarray) -> None:
        self._inputs = tf.nest.map_structure(tf.constant, self._inputs_of(held))
        begun = self._begin(self._inputs)
        is_new = tf.constant(np.isin(np.arange(len(held)), filled))
        self._state = _refilled(is_new, begun, self._state) if self._state else begun

    def step(self, busy: np.ndarray) -> tuple[int, Reader]:
        state = self._state = self._advance(self._inputs, self._state)
        return state["done"].shape[0], lambda name: np.asarray(state[name])[busy]


class DynamicBatch(_Batch):
    """For a CPU, where an idle slot would cost as much as a busy one: a call steps only those."""

    def fill(self, held: np.ndarray, filled: np.ndarray) -> None:
        inputs = self._inputs_of(held[filled])
        begun = self._begin(tf.nest.map_structure(tf.constant, inputs))
        for kept, new in ((self._inputs, inputs), (self._state, begun)):
            for name, rows in new.items():
                rows = np.asarray(rows)
                if name not in kept:
                    kept[name] = np.empty((len(held), *rows.shape[1:]), rows.dtype)
                kept[name][filled] = rows

    def step(self, busy: np.ndarray) -> tuple[int, Reader]:
        # oneDNN makes its kernels anew for each batch size, so there are four to an octave.
        unit = max(2, 1 << len(busy).bit_length() >> 3)
        rows = np.resize(busy, len(busy) + -len(busy) % unit)
        given = ({n: a[rows] for n, a in kept.items()} for kept in (self._inputs, self._state))
        state = {n: np.asarray(a)[: len(busy)] for n, a in self._advance(*given).items()}
        for name, values in state.items():
            self._state[name][busy] = values
        return len(rows), state.__getitem__


@traced
def _refilled(is_new: tf.Tensor, begun: Tensors, state: Tensors) -> Tensors:
    return {name: steps.choose(is_new, begun[name], state[name]) for name in state}
