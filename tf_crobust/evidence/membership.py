"""Which threats a witness lies within, judged from its pixels with SciPy's warp and not ours."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_crobust.data.arrays import as_unit
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.runtime import cores
from tf_crobust.store import spool
from tf_crobust.threat import Threat, ThreatModel

# By how much a user's transforms may enlarge the rounding of what comes before them.
_OWN_GAIN = 4


def noise_sizes(
    found: Witnesses, images: np.ndarray, threat: ThreatModel, slack: float = 1e-7
) -> np.ndarray:
    """[2, M]: each witness's distance from its image, and from its transform of that image.

    It is infinite if the pixels or the transform lie outside their limits.

    Args:
        slack: by how much rounding may have moved a pixel.
    """
    # A float32 coordinate is off by a share of the side, and so is a pixel read there.
    warp_slack = max(slack, 1e-6) + 4e-7 * max(images.shape[1:3]) * threat.space.stretch
    warp_slack *= (1 + threat.max_contrast) * (_OWN_GAIN if threat.transforms else 1)
    is_allowed = threat.space.contains(found.transform)

    def size(noise: np.ndarray, slack: float) -> float:
        return threat.noise.size(np.maximum(abs(noise) - slack, 0))

    def sizes_of(row: int) -> tuple[float, float]:
        example, transform, image = (spool.read(array, row) for array in found)
        if not ((image >= 0) & (image <= 1)).all():
            return np.inf, np.inf
        clean = as_unit(spool.read(images, example)).astype(np.float64)
        if not is_allowed[row]:
            return size(image - clean, slack), np.inf
        warped = reference_warp(clean, transform, threat) if transform.any() else clean
        return size(image - clean, slack), size(image - warped, warp_slack)

    with ThreadPoolExecutor(cores.usable()) as threads:
        return np.reshape([*threads.map(sizes_of, range(len(found.example)))], (-1, 2)).T


def within(
    found: Witnesses, images: np.ndarray, threat: ThreatModel, slack: float = 1e-7
) -> dict[Threat, np.ndarray]:
    """For each threat, whether each witness is one of the images that it allows."""
    return by_sizes(noise_sizes(found, images, threat, slack), threat.epsilon)


def by_sizes(sizes: np.ndarray, epsilon: float) -> dict[Threat, np.ndarray]:
    """As `within`, from the result of `noise_sizes`."""
    narrowest = {
        Threat.NOISE: sizes[0] <= epsilon,
        Threat.RT: sizes[1] == 0,
        Threat.COMPOSITION: sizes[1] <= epsilon,
    }
    return {
        wide: np.any([rows for narrow, rows in narrowest.items() if wide.contains(narrow)], axis=0)
        for wide in Threat
    }
