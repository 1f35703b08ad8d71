"""TRADES ℓ∞ and TRADES All in tuned PyTorch: bfloat16, channels last, and clean logits once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.torch_small_cnn import SmallCNN

_BETA, _DRAWS, _LIMITS = 6.0, 10, (np.radians(30), 3.0, 3.0)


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


def tuned_step(
    facts: dict[str, Any], pixels: np.ndarray, classes: np.ndarray
) -> Callable[[], float]:
    """One step of that defence and network on this batch. On a GPU, the network is compiled."""
    device, layout = "cuda" if torch.cuda.is_available() else "cpu", torch.channels_last
    is_wide = facts["network"].startswith("wrn")
    model = _wide_resnet(*map(int, facts["network"].split("-")[1:])) if is_wide else SmallCNN()
    model, epsilon = model.to(device, memory_format=layout), 0.031 if is_wide else 0.3
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    torch.backends.cudnn.benchmark = True
    network = torch.compile(model, dynamic=False) if device == "cuda" else model
    images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255).to(device, memory_format=layout)
    labels, third = torch.tensor(classes).long().to(device), len(pixels) // 3

    def noisy(centres: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        low, high = (centres - epsilon).clamp(min=0), (centres + epsilon).clamp(max=1)
        points = centres + 0.001 * torch.randn_like(centres)
        for _ in range(facts["pgd_steps"]):
            [slope] = torch.autograd.grad(
                _kl(reference, network(points.requires_grad_())).sum(), points
            )
            points = (points.detach() + epsilon / 4 * slope.sign()).clamp(low, high)
        return points

    def perturbed() -> torch.Tensor:
        clean = network(images)
        if facts["defense"] == "linf":
            return noisy(images, clean)
        warps = _warps(images[third:]).contiguous(memory_format=layout)
        logits = network(warps)
        worst = _kl(clean[third:, None], logits.view(-1, _DRAWS, 10)).argmax(1)
        worst += _DRAWS * torch.arange(len(worst), device=device)
        both = worst[:third]
        centres = torch.cat([images[:third], warps[both]]), torch.cat([clean[:third], logits[both]])
        return torch.cat([noisy(*centres), warps[worst[third:]]])

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            model.eval().requires_grad_(False)
            points = perturbed()
            model.train().requires_grad_()
            clean = network(images)
            loss = (
                functional.cross_entropy(clean, labels) + _BETA * _kl(clean, network(points)).mean()
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
