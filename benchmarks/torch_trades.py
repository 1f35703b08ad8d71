"""TRADES steps in PyTorch: as the reference recipe takes one, tuned, and by ART's trainer."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.torch_small_cnn import SmallCNN

EPSILON, BETA, PGD_STEPS = 0.3, 6.0, 10
STEP_SIZE = EPSILON / 6
Trainer = Callable[[np.ndarray, np.ndarray, int], None]


def _kl(clean: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return functional.kl_div(
        logits.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True
    )


def own_trainer(tuned: bool, bfloat16: bool = False) -> Trainer:
    """Untuned, it computes the clean logits again wherever it needs them, in float32."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = SmallCNN().to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned)

    def search(images: torch.Tensor) -> torch.Tensor:
        model.eval().requires_grad_(not tuned)
        low, high = (images - EPSILON).clamp(min=0), (images + EPSILON).clamp(max=1)
        kept = model(images) if tuned else None
        points = images + 0.001 * torch.randn_like(images)
        for _ in range(PGD_STEPS):
            points.requires_grad_()
            loss = _kl(model(images) if kept is None else kept, model(points))
            signs = torch.autograd.grad(loss, points)[0].sign()
            points = (points.detach() + STEP_SIZE * signs).clamp(low, high)
        model.train().requires_grad_()
        return points

    def train(images: np.ndarray, labels: np.ndarray, batch_size: int) -> None:
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2).clone(memory_format=layout)
        classes = torch.from_numpy(labels).long()
        for batch, truth in zip(pixels.split(batch_size), classes.split(batch_size), strict=True):
            with torch.autocast("cpu", enabled=bfloat16):
                perturbed = search(batch)
                clean = model(batch)
                kl = _kl(clean if tuned else model(batch), model(perturbed))
                loss = functional.cross_entropy(clean, truth) + BETA * kl
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def art_trainer() -> Trainer:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    model = SmallCNN()
    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        (1, 28, 28),
        10,
        torch.optim.Adam(model.parameters()),
        clip_values=(0, 1),
    )
    attack = ProjectedGradientDescent(
        classifier,
        eps=EPSILON,
        eps_step=STEP_SIZE,
        max_iter=PGD_STEPS,
        batch_size=128,
        verbose=False,
    )
    trainer = AdversarialTrainerTRADESPyTorch(classifier, attack, BETA)

    def train(images: np.ndarray, labels: np.ndarray, batch_size: int) -> None:
        one_hot = np.eye(10, dtype=np.float32)[labels]
        trainer.fit(images.transpose(0, 3, 1, 2), one_hot, batch_size=batch_size, nb_epochs=1)

    return train
