"""Fit a small network to a model's scores, so that attacks can follow its gradients."""

import math

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.models.protocol import Guide

# Larger images are averaged down to this side.
_LARGEST_SIDE = 32
# Each round asks so many questions, or as many as hold so many pixels, and then trains on all.
_ROUNDS, _QUERIES, _QUERIED_PIXELS = 8, 2048, 1 << 22
# The network and its training are as small as fits a digit classifier in a few seconds.
_FILTERS, _HIDDEN, _STEPS, _BATCH, _RATE = 16, 128, 250, 128, 3e-3


def fit_network(stage: Stage, examples: np.ndarray) -> Guide:
    """Asks the model about images near the examples, and trains a network to give its scores.

    After the first round, half of the questions are attacks on the network so far, which lie near
    the model's boundaries (Papernot et al., 2017).
    """
    rng, shape = np.random.default_rng([stage.config.seed, stage.first]), stage.image_shape
    share = min(1, max(0.25, stage.config.effort))
    count = round(share * min(_QUERIES, max(_BATCH, _QUERIED_PIXELS // math.prod(shape))))
    network = _network(_reduced(tf.zeros([1, *shape])).shape[1:], stage.num_classes, rng)
    steps, images, answers = round(share * _STEPS), [], []
    rate = keras.optimizers.schedules.CosineDecayRestarts(_RATE, steps, t_mul=1.0)
    network.compile(keras.optimizers.Adam(rate), "mse", steps_per_execution=steps)
    for number in range(_ROUNDS):
        points = _questions(stage, rng.choice(examples, count), rng)
        if number:
            points[::2] = _attacked(stage, network, points[::2], rng)
        images.append(_reduced(points).numpy())
        logits = np.nan_to_num(stage.pool.logits(points), posinf=0, neginf=0)
        answers.append(logits - logits.mean(axis=1, keepdims=True))
        targets = np.concatenate(answers) / (answers[0].std() or np.float32(1))
        pairs = tf.data.Dataset.from_tensor_slices((np.concatenate(images), targets))
        batches = pairs.shuffle(len(targets), number).repeat().batch(_BATCH, drop_remainder=True)
        network.fit(batches.take(steps), shuffle=False, verbose=0)
    return Guide("fitted", lambda points: network(_reduced(points)), compiles=True)


def _questions(stage: Stage, examples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Examples, most of them warped and some blended with another, with noise of up to 2 ε."""
    count, threat = len(examples), stage.threat
    shares = rng.uniform(-1, 1, (count, len(stage.space.names)))
    transforms = stage.space.at(shares) * (rng.random((count, 1)) < 0.7)
    centres = stage.centres(examples, transforms.astype(np.float32))
    blend, size = rng.random((2, count, 1, 1, 1), np.float32)
    blended = centres + np.maximum(blend - 0.5, 0) * (np.roll(centres, 1, axis=0) - centres)
    noise = threat.noise.steepest(rng.standard_normal(centres.shape, np.float32))
    return (blended + 2 * size * threat.epsilon * noise.numpy()).clip(0, 1)


def _attacked(
    stage: Stage, network: keras.Model, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The points, moved by up to 1.5 ε against the network's own answers."""
    moved = tf.constant(points)
    labels = tf.argmax(network(_reduced(moved)), axis=1)
    size = stage.threat.epsilon / 2 * rng.random((len(points), 1, 1, 1), np.float32)
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(moved)
            margin = losses.margin(network(_reduced(moved)), labels)
        step = size * stage.threat.noise.steepest(tape.gradient(margin, moved))
        moved = tf.clip_by_value(moved + step, 0.0, 1.0)
    return moved.numpy()


def _reduced(images: tf.Tensor) -> tf.Tensor:
    factor = math.ceil(max(images.shape[1:3]) / _LARGEST_SIDE)
    return tf.nn.avg_pool2d(images, factor, factor, "SAME") - 0.5


def _network(shape: tuple[int, ...], classes: int, rng: np.random.Generator) -> keras.Model:
    """A convolution and a hidden layer, beside a linear model. It ignores any global policy."""

    def layer(kind: type, *sizes: int, **options: object) -> keras.layers.Layer:
        drawn = keras.initializers.LecunNormal(int(rng.integers(1, 1 << 30)))
        return kind(*sizes, kernel_initializer=drawn, dtype="float32", **options)

    images, flat = keras.Input(shape), keras.layers.Flatten(dtype="float32")
    features = layer(keras.layers.Conv2D, _FILTERS, 4, 2, padding="same", activation="gelu")(images)
    features = layer(keras.layers.Dense, _HIDDEN, activation="relu")(flat(features))
    both = keras.layers.Concatenate(dtype="float32")([features, flat(images)])
    logits = keras.layers.Dense(classes, kernel_initializer="zeros", dtype="float32")(both)
    return keras.Model(images, logits)
