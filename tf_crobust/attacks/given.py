"""Points that come from outside our searches: a user's attack, or another tool's images."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.data.arrays import as_unit, clean_images
from tf_crobust.data.npz import read_npy
from tf_crobust.errors import UserError
from tf_crobust.evidence import membership
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.models.protocol import Model
from tf_crobust.store import files, spool
from tf_crobust.threat import Threat

# Another tool's float32 may leave a pixel this far outside; it is then put back on the limit.
_ROUNDING = 1e-5


class Given(PooledAttack):
    """Adversarial images that another tool made, to be checked against the threat and counted.

        cr.evaluate(model, images, labels, threat, ["standard", cr.attacks.Given(theirs)])

    Args:
        images: one for each example, in the same order, as uint8 or as floats from 0 to 1.
        transforms: [N, 3], if the images were warped before noise was added. They may also have
            a column for each further parameter of the threat.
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

    def take(self, rows: np.ndarray) -> "Given":
        """Those of some of the examples."""
        transforms = None if self.transforms is None else self.transforms[rows]
        return Given(spool.take(self.images, rows), transforms, self.name)

    def __repr__(self) -> str:
        return f"Given({self.name})"

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        places = stage.first + examples
        transforms = stage.starts(examples) if self.transforms is None else self.transforms[places]
        _submit(stage, self, examples, transforms, as_unit(spool.read(self.images, places)))


class UserAttackAdapter(PooledAttack):
    """Runs a user's attack, batch by batch."""

    def __init__(self, attack: Attack, name: str) -> None:
        self.attack, self.name, self.threat = attack, name, attack.threat
        self._counts = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._counted = functools.cache(functools.partial(_counted, counts=self._counts))

    def __repr__(self) -> str:
        return f"UserAttackAdapter({self.name})"

    def block_size(self, stage: Stage) -> int:
        return min(stage.block_size(), stage.pool.model.fixed_batch or stage.pool.size)

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        labels = stage.labels[examples]
        if not stage.criterion.has_harmless_mistakes(stage.labels, stage.num_classes):
            return self._attack(stage, examples, None)
        for label in np.unique(labels).tolist():
            self._attack(stage, examples[labels == label], label)
        return None

    def _attack(self, stage: Stage, examples: np.ndarray, label: int | None) -> None:
        model = stage.pool.model
        padded = np.resize(examples, model.fixed_batch or len(examples))
        images, labels = tf.constant(stage.clean(padded)), tf.constant(stage.labels[padded])
        returned = self.attack.run(self._counted(model, label), images, labels, stage.threat)
        stage.pool.passes.add(*np.maximum(self._counts.numpy(), 0).tolist())
        self._counts.assign([0, 0])
        shapes = [(len(padded), len(stage.space.names)), tuple(images.shape)]
        is_pair = isinstance(returned, tuple | list)
        given = [tuple(np.shape(part)) for part in returned] if is_pair else []
        if given not in (shapes, [(len(padded), 3), shapes[1]]):
            raise UserError(
                f"The attack {self.name} must return transforms {shapes[0]} and images "
                f"{shapes[1]}. Transforms of zero leave the images where they are."
            )
        transforms, points = (np.asarray(part, np.float32)[: len(examples)] for part in returned)
        _submit(stage, self, examples, transforms, points)


def _submit(
    stage: Stage,
    attack: Attack,
    examples: np.ndarray,
    transforms: np.ndarray,
    images: np.ndarray,
) -> None:
    """Claims the tries that lie within the attack's threat, and marks those that do not."""
    transforms = stage.space.padded(transforms)
    clipped = stage.space.clip(transforms)
    transforms = np.where(abs(transforms - clipped) <= _ROUNDING, clipped, transforms)
    images = np.where(abs(images - 0.5) <= 0.5 + _ROUNDING, images.clip(0, 1), images)
    tries = Witnesses(examples, transforms, images)
    inside = membership.within(tries, stage.images, stage.threat, _ROUNDING)
    allowed = inside[Threat.named(attack.threat)]
    # Rounding a try onto the limit must not turn pure noise or a pure warp into a composition.
    transforms = np.where(inside[Threat.NOISE][:, None], np.float32(0), transforms)
    is_warp = inside[Threat.RT] & transforms.any(axis=1)
    images[is_warp] = stage.centres(examples[is_warp], transforms[is_warp])
    stage.claim(examples[allowed], transforms[allowed], images[allowed])
    stage.unsearched[examples[~allowed]] = Unsearched.OUTSIDE_THREAT


def _counted(model: Model, label: int | None, counts: tf.Variable) -> Model:
    """The model, adding its forwards and gradients to `counts`, in a `tf.function` too.

    For images of one `label` its logits are merged, so that any attack aims at what counts.
    """

    @tf.custom_gradient
    def noted(images: tf.Tensor) -> Any:
        rows = tf.shape(images, tf.int64)[0]

        def backward(slope: tf.Tensor, variables: Any = None) -> tf.Tensor:
            with tf.control_dependencies([counts.assign_add([-rows, rows], read_value=False)]):
                return tf.identity(slope)

        with tf.control_dependencies([counts.assign_add([rows, 0], read_value=False)]):
            return tf.identity(images), backward

    def logits(images: tf.Tensor) -> tf.Tensor:
        plain = model(noted(tf.cast(images, tf.float32)))
        return plain if label is None else model.criterion.merged(plain, label)

    return dataclasses.replace(model, logits=logits)
