"""The copies of a PyTorch forward pass that attacks work on."""

import contextlib
import functools

import numpy as np
import torch

from tf_crobust.errors import first_line
from tf_crobust.models.outputs import agree
from tf_crobust.models.protocol import Copies, Head, Scores
from tf_crobust.models.torch.function import Forward, OnArrays, TorchFunction
from tf_crobust.models.torch.gradients import ForwardWatcher, HeadCall
from tf_crobust.models.torch.layout import allows_channels_last


def copies_of(
    forward: Forward, like: torch.Tensor, sample: np.ndarray, scores: OnArrays | None = None
) -> Copies:
    """`scores` gives the values, if `forward` only lends its gradients and has no head."""
    place, head = _find_head(forward, like, sample) if scores is None else (None, None)
    plain, steps = _cut(forward, place), set[str]()

    def bypassing(inputs: torch.Tensor) -> torch.Tensor:
        if not inputs.requires_grad:  # The watcher would take our own no_grad for the model's.
            return plain(inputs)
        watcher = ForwardWatcher(bypass=True)
        # With copies of the saved tensors, autograd has no reason to refuse a step in place.
        with torch.autograd.graph.saved_tensors_hooks(_unwatched_copy, lambda copy: copy):
            outputs = _watched(forward, watcher, inputs, place)
        steps.update(watcher.bypassed)
        return outputs

    failures = {call: _failure_of(TorchFunction(call, like), sample) for call in (plain, bypassing)}
    can_bypass = not failures[bypassing] and bool(steps or failures[plain])
    channels_last = allows_channels_last(forward, like, sample)

    def copy(is_bypassing: bool, quick: bool = False) -> Scores:
        function = TorchFunction(bypassing if is_bypassing else plain, like, channels_last, quick)
        return function.differentiable(None if quick else scores)

    bypassed, failure = copy(True) if can_bypass else None, failures[bypassing] and failures[plain]
    quick = functools.partial(copy, quick=True)
    return Copies(copy(False), bypassed, sorted(steps), quick, head, failure)


def before_head(forward: Forward, like: torch.Tensor, sample: np.ndarray) -> Forward:
    """The forward pass up to the softmax or the sigmoid that ends it, if one does."""
    return _cut(forward, _find_head(forward, like, sample)[0])


def _find_head(
    forward: Forward, like: torch.Tensor, sample: np.ndarray
) -> tuple[int | None, Head | None]:
    watcher, seen = ForwardWatcher(bypass=False), None
    with contextlib.suppress(Exception):
        seen = TorchFunction(functools.partial(_watched, forward, watcher), like).scores(sample)
    return (None, None) if seen is None else _head_among(watcher.heads, seen)


def _cut(forward: Forward, head: int | None) -> Forward:
    def cut(inputs: torch.Tensor) -> torch.Tensor:
        return _watched(forward, ForwardWatcher(bypass=False), inputs, head)

    return forward if head is None else cut


def _unwatched_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.detach().clone()


def _watched(
    forward: Forward, watcher: ForwardWatcher, inputs: torch.Tensor, head: int | None = None
) -> torch.Tensor:
    """The scores, or else what entered the call at that place among the watcher's heads."""
    with watcher:
        scores = forward(inputs)
    if head is None:
        return scores
    return watcher.heads[head].logits.reshape(-1, scores[0].numel())[: len(scores)]


def _head_among(calls: list[HeadCall], scores: np.ndarray) -> tuple[int | None, Head | None]:
    """The last call, counted from the end, with whose output the scores rise."""
    for place in range(-1, -len(calls) - 1, -1):
        output = calls[place].output.float().cpu().numpy().ravel()
        if output.size != scores.size:
            continue
        ordered = scores.ravel()[np.lexsort((scores.ravel(), output))]
        if (ordered[1:] >= ordered[:-1]).all():
            is_sigmoid = "softmax" not in calls[place].name
            return place, Head(is_sigmoid, is_exact=agree(output, scores.ravel(), 0))
    return None, None


def _failure_of(function: TorchFunction, sample: np.ndarray) -> str | None:
    try:
        function.gradient(sample, np.ones_like(function.scores(sample)))
    except Exception as error:
        return first_line(error)
    return None
