"""Find out whether a forward pass is the same function on channels-last input, which is quicker.

`flatten` gives a view in one layout and a copy in the other, so a later step in place may change
its result in only one of them.
"""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tf_crobust.models.outputs import agree
from tf_crobust.models.torch.function import Forward, TorchFunction
from tf_crobust.models.torch.settings import full_precision


class _WriteCounter(torch.overrides.TorchFunctionMode):
    """Notes, for each tensor that a call reads, how often it was written to since it was made."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[int] = []
        self._first_versions: dict[torch.Tensor, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__bool__", "__float__", "__int__", "item", "tolist"):
            raise ValueError("Other pixels may take another branch.")
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            # One that TorchScript made out of sight raises a KeyError.
            if tensor.grad_fn or tensor in self._first_versions:
                self.counts.append(tensor._version - self._first_versions[tensor])
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._first_versions.setdefault(tensor, tensor._version)
        return result


def allows_channels_last(forward: Forward, like: torch.Tensor, sample: np.ndarray) -> bool:
    """Whether both layouts give the same scores, and the same writes reach each call."""

    def counts_of_writes(layout: torch.memory_format) -> list[int]:
        with full_precision(), torch.inference_mode(False), _WriteCounter() as counter:
            inputs = torch.tensor(sample[:2]).to(like).requires_grad_()
            forward(inputs.clone(memory_format=layout)).clone()
        return counter.counts

    try:
        counts = [*map(counts_of_writes, (torch.contiguous_format, torch.channels_last))]
        plain, last = (TorchFunction(forward, like, is_last) for is_last in (False, True))
        return counts[0] == counts[1] and agree(plain.scores(sample), last.scores(sample))
    except Exception:  # Such as a call of `view`, or input that is no picture.
        return False
