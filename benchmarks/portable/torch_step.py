"""TRADES ℓ∞ and TRADES All in tuned PyTorch: bfloat16, channels last, and clean logits once.

On a GPU every part is compiled, and the whole step is also replayed as one CUDA graph.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.portable.timing import milliseconds
from benchmarks.torch_small_cnn import SmallCNN

_BETA, _DRAWS, _LIMITS = 6.0, 10, (math.radians(30), 3.0, 3.0)
_DEVICE, _LAYOUT = "cuda" if torch.cuda.is_available() else "cpu", torch.channels_last
# Each step has a process of its own, which keeps it here between `prepare` and `timed`.
_prepared: list[Callable[[], torch.Tensor]] = []


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.opening = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(True))
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            *(nn.BatchNorm2d(outputs), nn.ReLU(True)),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = (
            None if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        opened = self.opening(values)
        return self.body(opened) + (values if self.shortcut is None else self.shortcut(opened))


def _wide_resnet(depth: int, width: int) -> nn.Module:
    layers, inputs = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)], 16
    for group in range(3):
        for place in range((depth - 4) // 6):
            layers.append(_Block(inputs, inputs := 16 * width << group, 1 + (group > 0 == place)))
    head = [nn.BatchNorm2d(inputs), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *head, nn.Linear(inputs, 10))


def _kl(clean: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    clean, logits = clean.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (clean.exp() * (clean - logits)).sum(-1)


def _warps(images: torch.Tensor) -> torch.Tensor:
    images = images.repeat_interleave(_DRAWS, 0)
    draws = 2 * torch.rand(3, len(images), device=images.device) - 1
    turn, right, down = (limit * draw for limit, draw in zip(_LIMITS, draws, strict=True))
    pixel = 2 / images.shape[-1]
    rows = [turn.cos(), -turn.sin(), right * pixel, turn.sin(), turn.cos(), down * pixel]
    with torch.autocast(images.device.type, enabled=False):
        grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), images.shape, False)
        return functional.grid_sample(images, grid, align_corners=False)


def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False) if _DEVICE == "cuda" else function


def _frozen_copy(model: nn.Module) -> nn.Module:
    """For the search, whose many passes then need not cast the weights."""
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    for layer in [part for part in frozen.modules() if isinstance(part, nn.Conv2d | nn.Linear)][
        :-1
    ]:
        layer.bfloat16()
    return frozen


def tuned_step(
    facts: dict[str, Any], pixels: np.ndarray, classes: np.ndarray
) -> Callable[[], torch.Tensor]:
    """One step of that defence and network on this batch, which returns its loss."""
    is_wide = facts["network"].startswith("wrn")
    model = _wide_resnet(*map(int, facts["network"].split("-")[1:])) if is_wide else SmallCNN()
    model, epsilon = model.to(_DEVICE, memory_format=_LAYOUT), 0.031 if is_wide else 0.3
    frozen, optimizer = (
        _frozen_copy(model),
        torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True),
    )
    copies = [
        (list(kept.values()), [model.state_dict()[name] for name in kept])
        for dtype in (torch.bfloat16, torch.float32)
        if (kept := {n: value for n, value in frozen.state_dict().items() if value.dtype == dtype})
    ]
    images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255).to(_DEVICE, memory_format=_LAYOUT)
    labels, third = torch.tensor(classes).long().to(_DEVICE), len(pixels) // 3
    network, frozen_network = _compiled(model), _compiled(frozen)

    @_compiled
    def divergence(points: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        return _kl(reference, frozen(points)).sum()

    @_compiled
    def moved(points: torch.Tensor, slope: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
        points = points + epsilon / 4 * slope.sign()
        return points.clamp(centres - epsilon, centres + epsilon).clamp(0, 1)

    @_compiled
    def worst_warps(images: torch.Tensor, clean: torch.Tensor) -> tuple[torch.Tensor, ...]:
        warps = _warps(images).contiguous(memory_format=_LAYOUT)
        logits = frozen(warps)
        worst = _kl(clean[:, None], logits.view(-1, _DRAWS, 10)).argmax(1)
        worst = worst + _DRAWS * torch.arange(len(worst), device=_DEVICE)
        return warps[worst], logits[worst]

    @_compiled
    def loss_of(clean: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(clean, labels) + _BETA * _kl(clean, logits).mean()

    def noisy(centres: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        points = centres + 0.001 * torch.randn_like(centres)
        for _ in range(facts["pgd_steps"]):
            [slope] = torch.autograd.grad(divergence(points.requires_grad_(), reference), points)
            points = moved(points.detach(), slope, centres)
        return points

    def perturbed() -> torch.Tensor:
        clean = frozen_network(images)
        if facts["defense"] == "linf":
            return noisy(images, clean)
        warps, logits = worst_warps(images[third:], clean[third:])
        centres = torch.cat([images[:third], warps[:third]]).contiguous(memory_format=_LAYOUT)
        return torch.cat(
            [noisy(centres, torch.cat([clean[:third], logits[:third]])), warps[third:]]
        )

    def step() -> torch.Tensor:
        for targets, sources in copies:
            torch._foreach_copy_(targets, sources)
        with torch.autocast(_DEVICE, torch.bfloat16, cache_enabled=False):
            # With the strides of the images, it needs no second compilation.
            points = torch.empty_like(images).copy_(perturbed())
            loss = loss_of(network(images), network(points))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def prepare(facts: dict[str, Any], pixels: np.ndarray, classes: np.ndarray) -> None:
    """Compiles a step. Other programs may use the device meanwhile."""
    # cuDNN remembers its choices for each value of this, so it chooses afresh in `timed`.
    torch.backends.cudnn.deterministic = True
    _prepared.append(tuned_step(facts, pixels, classes))
    _prepared[-1]().item()


def timed(seconds: float) -> dict[str, Any]:
    """The prepared step's time. Nothing else may use the device meanwhile."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    step = _prepared.pop()
    found = {"pytorch_milliseconds": milliseconds(lambda: step().item(), seconds)}
    if _DEVICE == "cuda":
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):  # A stream must be warm before it is captured.
            step().item()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        found["pytorch_graph_milliseconds"] = milliseconds(
            lambda: (graph.replay(), loss.item()), seconds
        )
    return found | {"pytorch": str(torch.__version__)}
