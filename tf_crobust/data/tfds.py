"""Any image classification set of TensorFlow Datasets, by name or by its built folder."""

import contextlib
import functools
import io
import logging
import math
import sys
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from tf_crobust.config import DataConfig
from tf_crobust.data.arrays import check_image_shape
from tf_crobust.data.classes import normal
from tf_crobust.data.examples import Examples, Source, Streamed
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files

log = logging.getLogger(__name__)


class TfdsSource(Source):
    """TFDS has already mixed each split, by the hashes of its examples."""

    def __init__(self, config: DataConfig, background: float) -> None:
        if config.first_label:
            raise UserError("TFDS numbers its classes from 0: leave out --first_label.")
        self.name, self._background = config.dataset, background
        self._builder, self._config = _prepared_builder(config), config
        info = self._builder.info
        self._image_key = self._feature_key(tfds.features.Image, 0)
        self._label_key = self._feature_key(tfds.features.ClassLabel, 1)
        self._image, label = info.features[self._image_key], info.features[self._label_key]
        self.num_classes = label.num_classes
        self._own_names = list(map(normal, label.names))
        self.class_names = self._own_names
        size = config.final_size or self._image.shape[:2]
        if None in size:
            raise UserError(f"The images of {self.name} differ in size: give --image_size.")
        check_image_shape(size, self.name)
        self.image_shape = (*size, config.channels or (1 if self._image.shape[2] in (1, 2) else 3))

    def size(self, split: str) -> int:
        return int(self._builder.info.splits[self._own_name(split)].num_examples)

    def read(self, split: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        images = np.empty((stop - start, *self.image_shape), np.uint8)
        labels = np.empty(stop - start, np.int32)
        records = self._records(f"{self._own_name(split)}[{start}:{stop}]", None)
        batches = records.map(self._decode, tf.data.AUTOTUNE).batch(256).as_numpy_iterator()
        for row, batch in zip(range(0, stop - start, 256), batches, strict=True):
            images[row : row + 256], labels[row : row + 256] = batch
        if labels.min() < 0:
            raise UserError(
                f"The {split} split of {self.name} has no labels: use --split=validation."
            )
        return images, labels

    def stream(self, stop: int) -> Examples:
        split = self._builder.info.splits["train"]

        def decode(records: Any) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.map_fn(self._decode, records, fn_output_signature=(tf.uint8, tf.int32))

        return Streamed(
            stop,
            files.fingerprint(self._builder.info.full_name, f"{stop} {split.num_bytes}"),
            split.num_bytes // split.num_examples or math.prod(self.image_shape),
            lambda seed: self._records(f"train[:{stop}]", seed),
            decode,
        )

    def notes(self, split: str) -> list[str]:
        if split != "test" or self._own_name(split) == split:
            return []
        return ["The data set has no labelled test split, so its validation split was used."]

    def _own_name(self, split: str) -> str:
        splits = self._builder.info.splits
        if split == "test" and "validation" in splits and not self._has_test_labels:
            return "validation"
        if split not in splits:
            raise UserError(f"{self.name} has no {split} split, only {', '.join(splits)}.")
        return split

    @functools.cached_property
    def _has_test_labels(self) -> bool:
        """TFDS gives the label −1 to every example of a split whose labels are withheld."""
        if "test" not in self._builder.info.splits:
            return False
        return all(record[self._label_key] >= 0 for record in self._records("test[:1]", None))

    def _feature_key(self, kind: type, position: int) -> str:
        info = self._builder.info
        features = info.features if isinstance(info.features, tfds.features.FeaturesDict) else {}
        keys = [key for key, feature in features.items() if isinstance(feature, kind)]
        usual = [
            *(info.supervised_keys or ())[position : position + 1],
            ("image", "label")[position],
        ]
        for key in usual + (keys if len(keys) == 1 else []):
            if key in keys:
                return key
        raise UserError(
            f"{self.name} is not an image classification set: it lacks one {kind.__name__}."
        )

    def _records(self, split: str, seed: int | None) -> tf.data.Dataset:
        # Without a seed, shards are read one by one, so that any slice keeps the source's order.
        config = tfds.ReadConfig(
            shuffle_seed=seed,
            interleave_cycle_length=1 if seed is None else 16,
            try_autocache=False,
        )
        records = self._builder.as_dataset(
            split=split,
            shuffle_files=seed is not None,
            read_config=config,
            decoders={self._image_key: tfds.decode.SkipDecoding()},
        )
        return records.map(lambda record: {key: record[key] for key in self._keys})

    @property
    def _keys(self) -> tuple[str, str]:
        return self._image_key, self._label_key

    def _decode(self, record: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        image = self._image.decode_example(record[self._image_key])
        if self._config.crop or image.dtype != tf.uint8 or image.shape != self.image_shape:
            image = self._convert(tf.image.convert_image_dtype(image, tf.float32))
        # A withheld label is −1, and stays so.
        labels = np.array([-1, *self.numbers_of(self._own_names)], np.int32)
        return image, tf.gather(labels, record[self._label_key] + 1)

    def _convert(self, image: tf.Tensor) -> tf.Tensor:
        height, width, channels = self.image_shape
        count = tf.shape(image)[-1]
        alpha = tf.where(count % 2 == 0, image[..., -1:], 1.0)
        colour = tf.gather(image, tf.where(count < 3, [0, 0, 0], [0, 1, 2]), axis=-1)
        colour = tf.ensure_shape(colour * alpha + self._background * (1 - alpha), [None, None, 3])
        image = tf.image.rgb_to_grayscale(colour) if channels == 1 else colour
        if self._config.crop:
            size = tf.shape(image)[:2]
            if self._config.resize:
                size = size * self._config.resize // tf.reduce_min(size)
                image = tf.image.resize(image, size, self._config.interpolation, antialias=True)
            rounded = tf.floor if self._config.crop_rounding == "down" else tf.round
            top, left = tf.unstack(tf.cast(rounded((size - height) / 2), tf.int32))
            image = tf.image.crop_to_bounding_box(image, top, left, height, width)
        else:
            image = tf.image.resize(
                image, (height, width), self._config.interpolation, antialias=True
            )
        return tf.saturate_cast(tf.round(image * 255), tf.uint8)


def _prepared_builder(config: DataConfig) -> Any:
    # Else TFDS asks Google Cloud about every data set, even one that is already on disk.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    # Its ten retries, at doubling intervals, would leave an offline user waiting for minutes.
    downloader.MAX_RETRIES = 4
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    try:
        if files.gfile.isdir(config.dataset):
            return tfds.builder_from_directory(config.dataset)
        builder = tfds.builder(config.dataset, data_dir=config.data_dir)
    except Exception as error:
        raise UserError(
            f"--dataset={config.dataset} is no file, folder or TFDS data set ({first_line(error)})."
        ) from error
    if builder.is_prepared():
        return builder
    log.info("Preparing %s in %s", config.dataset, builder.data_dir)
    download = tfds.download.DownloadConfig(manual_dir=config.manual_dir, try_download_gcs=False)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            builder.download_and_prepare(download_config=download)
    except Exception as error:
        raise UserError(
            f"TFDS could not download or prepare {config.dataset} ({first_line(error)}).\n"
            "Put its files in --manual_dir, or use an .npz, a folder of images or mnist_5k."
        ) from error
    return builder
