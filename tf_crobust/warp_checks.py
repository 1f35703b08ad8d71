"""Try a threat's transforms on a few images, before any figure or proof rests on them."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.threat import ThreatModel, Transform
from tf_crobust.threat.family import check_channels

_TRIALS, _MOST_VALUES, _ROUNDING = 64, 1 << 21, 2e-6


def check_transforms(threat: ThreatModel, images: np.ndarray, proofs: bool = False) -> None:
    """Refuses one of ours that does not suit these images, or a user's that breaks a rule on them.

    Args:
        images: floats.
        proofs: also require ranges, which must hold at random points.
    """
    check_channels(threat.families, images.shape[3])
    for ours in threat.built_in if proofs else ():
        if ours.unprovable:
            raise UserError(
                f"Nothing can be proved about {ours.noun}, as {ours.unprovable}. Give "
                f"--{ours.setting}=0, or leave out proofs of transforms and the certified defence."
            )
    rng = np.random.default_rng(0)
    count = np.clip(_MOST_VALUES // images[0].size, 4, _TRIALS)
    for family in threat.transforms:
        sample = np.resize(np.float32(images), (count, *images.shape[1:]))
        sample[::4] = rng.random(sample[::4].shape)
        low, high = np.array(list(family.limits.values()), np.float32).T
        shares = rng.uniform(-0.2, 1.2, (3, count, len(low))).clip(0, 1)
        least, parameters, greatest = np.sort(np.float32(low + shares * (high - low)), axis=0)
        result = _check_apply(family, sample, parameters)
        if proofs:
            reach = rng.random((2, *sample.shape)) * (np.arange(count) % 2)[:, None, None, None]
            box = (sample - reach[0] / 4).clip(0, 1), (sample + reach[1] / 4).clip(0, 1)
            for cell in (*box, least, greatest), (sample, sample, parameters, parameters):
                lowest, highest = _traced(family, family.ranges)(*cell)
                if not ((lowest - _ROUNDING <= result) & (result <= highest + _ROUNDING)).all():
                    raise _fault(family, "its ranges do not hold all that its apply gives")


def _check_apply(family: Transform, images: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    apply = _traced(family, family.apply)
    result = apply(images, parameters)
    if result.shape != images.shape or np.isnan(result).any():
        raise _fault(family, f"its apply must give numbers in the images' shape, {images.shape}")
    if not np.allclose(apply(images, 0 * parameters), images, 0, _ROUNDING):
        raise _fault(family, "it changes the image when its parameters are zero")
    if not np.allclose(apply(images[:2], parameters[:2]), result[:2], 0, _ROUNDING):
        raise _fault(family, "its result is random, or depends on the other images of the batch")
    for image, values, due in zip(images[:4], parameters, result, strict=False):
        reference = np.clip(family.reference(image.astype(float), values.astype(float)), 0, 1)
        if reference.shape != due.shape or not np.allclose(reference, due, 0, _ROUNDING):
            raise _fault(family, "its reference and its apply give different images")
    return result


def _traced(family: Transform, method: Callable[..., tf.Tensor]) -> Callable[..., np.ndarray]:
    """The method as attacks and training run it: in a graph, on any number of images."""

    # Under a global seed, each new trace would repeat the same random draws.
    function = tf.function(method, autograph=False)

    def call(*arrays: np.ndarray) -> np.ndarray:
        specs = [tf.TensorSpec([None, *array.shape[1:]]) for array in arrays]
        try:
            graph = function.get_concrete_function(*specs)
            return np.clip(graph(*(tf.constant(array, tf.float32) for array in arrays)), 0, 1)
        except UserError:
            raise
        except Exception as error:
            cause = f"its {method.__name__} does not run in a tf.function ({first_line(error)})"
            raise _fault(family, cause) from error

    return call


def _fault(family: Transform, cause: str) -> UserError:
    return UserError(f"The transform {family.name} cannot be used: {cause}.")
