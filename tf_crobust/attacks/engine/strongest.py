"""Keep, for every image, the point that came nearest to fooling the model."""

import numpy as np

from tf_crobust.data.arrays import as_unit
from tf_crobust.evidence.witnesses import Witnesses


class Strongest:
    """A row for each example. Until a search offers a point, it is the image as it is."""

    def __init__(self, images: np.ndarray, parameters: int) -> None:
        self.images = np.array(as_unit(images), np.float32)
        self.transforms = np.zeros((len(images), parameters), np.float32)
        self._margins = np.full(len(images), -np.inf)

    def offer(self, points: Witnesses, margins: np.ndarray | float) -> None:
        """Keeps those of the points, one to an example, whose margins are the highest so far."""
        is_better = margins > self._margins[points.example]
        rows, self.transforms[rows], self.images[rows] = points.take(is_better)
        self._margins[points.example] = np.fmax(margins, self._margins[points.example])
