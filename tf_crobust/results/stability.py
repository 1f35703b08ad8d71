"""How far a model's logits move over the grid of warps, and the file that holds it."""

import dataclasses

import numpy as np

from tf_crobust.store import files, records
from tf_crobust.store.ownership import OwnedFolder

FORMAT, FILE = 1, "stability.npz"


@dataclasses.dataclass(frozen=True)
class Stability:
    """For N images and G transforms. Distances have two leading axes: [warp alone, warp and then
    PGD] and [‖f(x) − f(x')‖₂, the same over ‖f(x)‖₂].

    Args:
        transforms: [G, P].
        by_transform: [2, 2, G], medians over the images.
        by_image: [2, 2, N], medians over the transforms.
        stands_at_worst: [N], correct after PGD around the warp that is worst alone.
        stands_everywhere: [N], correct after PGD around every warp.
        specimens: [S, 4, H, W, C] in uint8: clean, with noise, warped, and with both.
        specimen_labels: [S].
        specimen_predictions: [S, 4].
        warnings: what a reader should know about the model.
    """

    transforms: np.ndarray
    by_transform: np.ndarray
    by_image: np.ndarray
    stands_at_worst: np.ndarray
    stands_everywhere: np.ndarray
    specimens: np.ndarray
    specimen_labels: np.ndarray
    specimen_predictions: np.ndarray
    warnings: tuple[str, ...] = ()

    def by_strength(self) -> tuple[np.ndarray, np.ndarray]:
        """Each value of |θ| + |dx| + |dy| [V], and the mean of the medians there [2, 2, V]."""
        strength = np.abs(self.transforms[:, :3]).sum(axis=1).round(3)
        values = np.unique(strength)
        means = [self.by_transform[..., strength == value].mean(axis=-1) for value in values]
        return values, np.stack(means, axis=-1)

    def save(self, folder: files.PathLike) -> None:
        """Writes `stability.npz` in the folder."""
        OwnedFolder(folder).write_arrays(FILE, {"format": FORMAT, **vars(self)})

    @classmethod
    def load(cls, folder: files.PathLike) -> "Stability | None":
        """None if the folder holds none."""
        path = files.join(folder, FILE)
        if not files.gfile.exists(path):
            return None
        arrays = files.read_arrays(path)
        with records.naming_damage(path):
            files.check_format(path, int(arrays["format"]), FORMAT)
            warnings = tuple(map(str, arrays.get("warnings", ())))
            return records.pick(cls, {**arrays, "warnings": warnings})
