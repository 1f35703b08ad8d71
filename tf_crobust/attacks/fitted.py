"""Fit a small network to a model's answers, so that attacks can follow its gradients."""

import functools
import math

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.context import Context
from tf_crobust.models.protocol import Guide

# Larger images are averaged down to this side.
_LARGEST_SIDE = 32
_ROUNDS, _QUERIES, _STEPS, _BATCH = 8, 2048, 250, 128
_QUERIED_PIXELS = 1 << 22
_FILTERS, _HIDDEN, _RATE = 16, 128, 3e-3

Weights = list[tf.Tensor]


def fit_network(context: Context, examples: np.ndarray) -> Guide:
    """Asks the model about images near the examples, and trains a network to give its scores.

    After the first round, half of the questions are attacks on the network so far, which lie near
    the model's boundaries (Papernot et al., 2017).
    """
    rng, shape = (
        np.random.default_rng([context.config.seed, context.first]),
        context.image_shape,
    )
    share = min(1, max(0.25, context.config.effort))
    count = round(share * min(_QUERIES, max(_BATCH, _QUERIED_PIXELS // math.prod(shape))))
    weights = _initial(_reduced(tf.zeros([1, *shape])).shape[1:], context.num_classes, rng)
    images, answers = [], []
    for number in range(_ROUNDS):
        points = _questions(context, rng.choice(examples, count), rng)
        if number:
            points[::2] = _attacked(context, weights, points[::2], rng)
        images.append(_reduced(points).numpy())
        logits = np.nan_to_num(context.pool.logits(points), posinf=0, neginf=0)
        answers.append(logits - logits.mean(axis=1, keepdims=True))
        targets = np.concatenate(answers) / (answers[0].std() or np.float32(1))
        batches = rng.integers(count * len(images), size=(round(share * _STEPS), _BATCH))
        weights = _trained(weights, np.concatenate(images), targets, batches)
    return Guide("fitted", lambda points: _logits(weights, _reduced(points)), compiles=True)


def _questions(context: Context, examples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Warped examples, some blended with another, with noise of up to twice the budget."""
    count, threat = len(examples), context.threat
    shares = rng.uniform(-1, 1, (count, len(context.space.names)))
    transforms = context.space.at(shares) * (rng.random((count, 1)) < 0.7)
    centres = context.centres(examples, transforms.astype(np.float32))
    blend, size = rng.random((2, count, 1, 1, 1), np.float32)
    blended = centres + np.maximum(blend - 0.5, 0) * (np.roll(centres, 1, axis=0) - centres)
    noise = threat.noise.steepest(rng.standard_normal(centres.shape, np.float32))
    return (blended + 2 * size * threat.epsilon * noise.numpy()).clip(0, 1)


def _attacked(
    context: Context, weights: Weights, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The points, moved by up to 1.5 ε against the network's own answers."""
    labels = tf.argmax(_logits(weights, _reduced(points)), axis=1)
    size = context.threat.epsilon / 2 * rng.random((len(points), 1, 1, 1), np.float32)
    moved = tf.constant(points)
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(moved)
            margin = losses.margin(_logits(weights, _reduced(moved)), labels)
        step = size * context.threat.noise.steepest(tape.gradient(margin, moved))
        moved = tf.clip_by_value(moved + step, 0.0, 1.0)
    return moved.numpy()


def _reduced(images: tf.Tensor) -> tf.Tensor:
    factor = math.ceil(max(images.shape[1:3]) / _LARGEST_SIDE)
    return (tf.nn.avg_pool2d(images, factor, factor, "SAME") if factor > 1 else images) - tf.ones(
        ()
    ) / 2


def _initial(shape: tuple[int, ...], classes: int, rng: np.random.Generator) -> Weights:
    height, width, channels = shape
    features = math.ceil(height / 2) * math.ceil(width / 2) * _FILTERS
    kernels = [(4, 4, channels, _FILTERS), (features, _HIDDEN), (_HIDDEN, classes)]
    weights = []
    for kernel in kernels:
        weights += [rng.normal(0, math.prod(kernel[:-1]) ** -0.5, kernel), np.zeros(kernel[-1])]
    shortcut = np.zeros((math.prod(shape), classes))
    return [tf.constant(array, tf.float32) for array in (*weights, shortcut)]


def _logits(weights: Weights, images: tf.Tensor) -> tf.Tensor:
    """A convolution and a hidden layer, beside a linear model."""
    kernel, bias, hidden, hidden_bias, last, last_bias, shortcut = weights
    features = tf.nn.softplus(4 * (tf.nn.conv2d(images, kernel, 2, "SAME") + bias)) / 4
    features = tf.nn.relu(_rows(features) @ hidden + hidden_bias)
    return features @ last + last_bias + _rows(images) @ shortcut


def _rows(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [tf.shape(values)[0], -1])


@functools.partial(tf.function, autograph=False, reduce_retracing=True)
def _trained(
    weights: Weights, images: tf.Tensor, answers: tf.Tensor, batches: tf.Tensor
) -> Weights:
    """The weights after a step of RMSprop with momentum on each batch of rows."""
    steps = tf.shape(batches)[0]

    def step(done: tf.Tensor, weights: Weights, means: Weights, squares: Weights) -> list[object]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits = _logits(weights, tf.gather(images, batches[done]))
            loss = tf.reduce_mean((logits - tf.gather(answers, batches[done])) ** 2)
        slopes = tape.gradient(loss, weights)
        means = [0.9 * mean + 0.1 * slope for mean, slope in zip(means, slopes, strict=True)]
        squares = [0.99 * old + 0.01 * slope**2 for old, slope in zip(squares, slopes, strict=True)]
        rate = _RATE * tf.cast(tf.minimum((done + 1) / 20, 1 - done / steps), tf.float32)
        moves = [
            mean / (tf.sqrt(square) + 1e-8) for mean, square in zip(means, squares, strict=True)
        ]
        weights = [weight - rate * move for weight, move in zip(weights, moves, strict=True)]
        return [done + 1, weights, means, squares]

    zeros = [tf.zeros_like(weight) for weight in weights]
    return tf.while_loop(lambda done, *_: done < steps, step, [0, weights, zeros, zeros])[1]
