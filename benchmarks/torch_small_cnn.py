"""SmallCNN in PyTorch, for the peers that we measure ourselves against."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.Conv2d(32, 32, 3), nn.ReLU(True)),
            nn.MaxPool2d(2),
            *(nn.Conv2d(32, 64, 3), nn.ReLU(True), nn.Conv2d(64, 64, 3), nn.ReLU(True)),
            nn.MaxPool2d(2),
        )
        self.hidden = nn.Sequential(
            nn.Linear(1024, 200), nn.ReLU(True), nn.Dropout(), nn.Linear(200, 200), nn.ReLU(True)
        )
        self.head = nn.Linear(200, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Flattened channels-last, so that Keras's dense weights fit as they are.
        hidden = self.hidden(self.features(images).permute(0, 2, 3, 1).flatten(1))
        with torch.autocast("cpu", enabled=False):
            return self.head(hidden.float())
