"""The tf.data pipeline of training. A batch depends on the seed, the step and the replica alone."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import warp
from tf_crobust.data.examples import Examples
from tf_crobust.runtime import compat
from tf_crobust.threat import ThreatModel, fill

_CROP_PADDING = 4
# Apart from the streams that the defences draw from.
_CROP, _FLIP, _TRANSFORMS = range(10, 13)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Shuffles, augments, draws RT candidates and prefetches.

    Args:
        batch_size: over all replicas. What is left of an epoch after whole batches is dropped.
        rt_draws: candidates per image, or 0 for none.
        warp_candidates: also emit the warped images; else the step warps them on the device.
        rt_spread: above 1, the draws favour the limits.
    """

    examples: Examples
    threat: ThreatModel
    batch_size: int
    seed: int = 0
    random_crop: bool = False
    random_flip: bool = False
    rt_draws: int = 10
    warp_candidates: bool = False
    rt_spread: float = 1.0

    @property
    def steps_per_epoch(self) -> int:
        """The whole batches in the examples."""
        return self.examples.size // self.batch_size

    def rest_of_epoch(
        self, step: int, context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """This worker's batches from `step` to the end of its epoch, one per replica and step."""
        context = context or tf.distribute.InputContext()
        replicas = context.num_replicas_in_sync
        per_worker = replicas // context.num_input_pipelines
        epoch, done = divmod(step, self.steps_per_epoch)
        order = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0] >> 1)
        return compat.without_autotuning(
            self.examples.records(order)
            .batch(self.batch_size // replicas, drop_remainder=True)
            .take(self.steps_per_epoch * replicas)
            .skip(done * replicas)
            .enumerate(step * replicas)
            .filter(lambda number, _: number % replicas // per_worker == context.input_pipeline_id)
            .map(self._prepare, num_parallel_calls=2, deterministic=True)
            .prefetch(2 * per_worker)
        )

    def _prepare(self, number: tf.Tensor, records: Any) -> dict[str, tf.Tensor]:
        def seed(purpose: int) -> tf.Tensor:
            stream = tf.constant([self.seed, purpose], tf.int64)
            return tf.random.experimental.stateless_fold_in(stream, number)

        size = tf.nest.flatten(records)[0].shape[0]
        images, labels = self.examples.decode(records)
        images = tf.ensure_shape(images, [size, None, None, None])
        if images.dtype == tf.uint8:
            images = tf.cast(images, tf.float32) / 255
        if self.random_crop:
            images = self._crop(images, seed(_CROP))
        if self.random_flip:
            images = tf.image.stateless_random_flip_left_right(images, seed(_FLIP))
        batch = {"images": images, "labels": tf.ensure_shape(labels, [size])}
        if self.rt_draws:
            transforms = warp.sample_transforms(
                self.threat, seed(_TRANSFORMS), size, self.rt_draws, self.rt_spread
            )
            batch["transforms"] = transforms
            if self.warp_candidates:
                batch["warped"] = warp.warp_on_host(
                    images, transforms, self.threat.fill, self.threat.families
                )
        return batch

    def _crop(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        padded = fill.padded(images, _CROP_PADDING, self.threat.fill)
        return tf.map_fn(
            lambda pair: tf.image.stateless_random_crop(pair[0], images.shape[1:], pair[1]),
            (padded, tf.random.experimental.stateless_split(seed, images.shape[0])),
            fn_output_signature=tf.TensorSpec(images.shape[1:]),
        )
