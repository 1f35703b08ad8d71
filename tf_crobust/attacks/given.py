"""Points that come from outside our searches: a user's attack, or another tool's images."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks import membership
from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack, Unsearched
from tf_crobust.attacks.witnesses import Witnesses, transforms_of
from tf_crobust.data.arrays import as_unit, clean_images
from tf_crobust.data.npz import read_npy
from tf_crobust.errors import UserError
from tf_crobust.models.protocol import Model, Passes
from tf_crobust.store import files, spool
from tf_crobust.threat import NORMS

# Another tool's float32 may leave a pixel this far outside; it is then put back on the limit.
_ROUNDING = 1e-5
OUTSIDE = (
    "Its tries lie outside its threat, and do not count. Keep pixels from 0 to 1 and within ε of "
    "the warped image, and transforms within the limits."
)


class Given(PooledAttack):
    """Adversarial images that another tool made, to be checked against the threat and counted.

        cr.evaluate(model, images, labels, threat, ["standard", cr.attacks.Given(theirs)])

    Args:
        images: one for each example, in the same order, as uint8 or as floats from 0 to 1.
        transforms: [N, 3], if the images were warped before noise was added.
        name: their key in the results.
    """

    def __init__(self, images: Any, transforms: Any = None, name: str = "given") -> None:
        self.images, self.name = clean_images(images, "The adversarial images"), name
        self.transforms = None if transforms is None else np.asarray(transforms, np.float32)
        self.threat = "linf" if transforms is None else "composition"

    @classmethod
    def from_file(cls, path: files.PathLike) -> "Given":
        """From an `.npy` of the images, or an `.npz` of `image` and perhaps `transform`."""
        if str(path).lower().endswith(".npy"):
            return cls(read_npy(str(path)))
        arrays = files.read_arrays(path)
        transforms = arrays.pop("transform", arrays.pop("transforms", None))
        names = [name for name in arrays if name in ("image", "images", "x_adv")] or list(arrays)
        if len(names) != 1:
            raise UserError(
                f"{path} holds {', '.join(arrays)}: name the adversarial images `image`."
            )
        return cls(arrays[names[0]], transforms)

    def __repr__(self) -> str:
        return f"Given({self.name})"

    def search(self, context: Context, examples: np.ndarray) -> Unsearched:
        def work(block: slice) -> Arrays:
            places = context.first + examples[block]
            images = as_unit(spool.read(self.images, places))
            return _submit(
                context, self, examples[block], transforms_of(places, self.transforms), images
            )

        return Unsearched(examples[context.in_blocks(examples, work)["outside"]], OUTSIDE)


class Checked(PooledAttack):
    """Runs a user's attack, batch by batch."""

    def __init__(self, attack: Attack, name: str) -> None:
        self.attack, self.name = attack, name
        self.threat = "linf" if attack.threat in NORMS else attack.threat

    def __repr__(self) -> str:
        return f"Checked({self.name})"

    def search(self, context: Context, examples: np.ndarray) -> Unsearched:
        model, size = context.pool.model, context.pool.model.fixed_batch or context.pool.size
        counts = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        counted = _counted(model, counts)

        def work(block: slice) -> Arrays:
            rows = examples[block]
            padded = np.resize(rows, model.fixed_batch or len(rows))
            images, labels = tf.constant(context.clean(padded)), tf.constant(context.labels[padded])
            returned = self.attack.run(counted, images, labels, context.threat)
            _move(counts, context.pool.passes)
            shapes = [(len(padded), 3), tuple(images.shape)]
            is_pair = isinstance(returned, tuple | list)
            if not is_pair or [tuple(np.shape(part)) for part in returned] != shapes:
                raise UserError(
                    f"The attack {self.name} must return transforms {shapes[0]} and images "
                    f"{shapes[1]}. Transforms of zero leave the images where they are."
                )
            tries = (np.asarray(part, np.float32)[: len(rows)] for part in returned)
            return _submit(context, self, rows, *tries)

        outside = context.in_blocks(examples, work, most=size)["outside"]
        return Unsearched(examples[outside], OUTSIDE)


def _submit(
    context: Context,
    attack: Attack,
    examples: np.ndarray,
    transforms: np.ndarray,
    images: np.ndarray,
) -> Arrays:
    """Claims the tries that lie within the attack's threat, and marks those that do not."""
    threat, limits = context.threat, context.threat.limits
    transforms = np.where(
        abs(transforms) <= limits + _ROUNDING, transforms.clip(-limits, limits), transforms
    )
    images = np.where(abs(images - 0.5) <= 0.5 + _ROUNDING, images.clip(0, 1), images)
    inside = membership.within(
        Witnesses(examples, transforms, images), context.images, threat, _ROUNDING
    )
    allowed = inside[threat.key(attack.threat)]
    # What is noise alone stays so when it is put on the limit, and a warp alone stays that.
    transforms = np.where(inside[threat.norm][:, None], np.float32(0), transforms)
    is_warp = inside["rt"] & transforms.any(axis=1)
    images[is_warp] = context.centres(examples[is_warp], transforms[is_warp])
    context.claim(examples[allowed], transforms[allowed], images[allowed])
    return {"outside": ~allowed}


def _counted(model: Model, counts: tf.Variable) -> Model:
    """The model, adding its forwards and gradients to `counts`, in a `tf.function` too."""

    @tf.custom_gradient
    def noted(images: tf.Tensor) -> Any:
        rows = tf.shape(images, tf.int64)[0]

        def backward(slope: tf.Tensor, variables: Any = None) -> tf.Tensor:
            with tf.control_dependencies([counts.assign_add([-rows, rows], read_value=False)]):
                return tf.identity(slope)

        with tf.control_dependencies([counts.assign_add([rows, 0], read_value=False)]):
            return tf.identity(images), backward

    return dataclasses.replace(model, logits=lambda x: model(noted(tf.cast(x, tf.float32))))


def _move(counts: tf.Variable, passes: Passes) -> None:
    passes.add(*np.maximum(counts.numpy(), 0).tolist())
    counts.assign([0, 0])
