"""Each defence, worked out again in float64 with NumPy and SciPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special

import tf_crobust as cr
from tests import tiny_networks
from tests.support import scipy_warp
from tf_crobust import defenses
from tf_crobust.config import PAPER_DEFENSES
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.runtime import hardware

SHAPE, COUNT, BETA, DECAY, STEPS, SIZE = (4, 3, 1), 8, 2.5, 0.01, 3, 0.04
JITTER = 0.9
THREAT = cr.ThreatModel(0.1, 10, 0.2)
RANDOM = np.random.default_rng(5)
IMAGES = RANDOM.random((COUNT, *SHAPE), np.float32)
LABELS = RANDOM.integers(3, size=COUNT).astype(np.int32)
TRANSFORMS = np.float32(RANDOM.uniform(-1, 1, (COUNT, 10, 3)) * THREAT.space.high)
START = np.float32(30 * RANDOM.normal(size=SHAPE))
WEIGHTS = [np.float32(RANDOM.normal(size=shape) / 2) for shape in [(12, 6), (6,), (6, 3), (3,)]]


def log_p(images, weights=WEIGHTS):
    w1, b1, w2, b2 = weights
    logits = np.tanh(np.float64(images).reshape(-1, 12) @ w1 + b1) @ w2 + b2
    return special.log_softmax(logits, axis=1)


def kl(first, second, weights=WEIGHTS):
    reference = log_p(first, weights)
    return (np.exp(reference) * (reference - log_p(second, weights))).sum(axis=1)


def nearest_allowed(point, centre):
    return np.clip(point, centre - THREAT.epsilon, centre + THREAT.epsilon).clip(0, 1)


def climbed(point, centre, loss, sizes):
    for size in sizes:
        slope = optimize.approx_fprime(point.ravel(), loss)
        point = nearest_allowed(point + size * np.sign(slope).reshape(SHAPE), centre)
    return point


def noisy(centre):
    start = np.float64(centre) + 0.001 * START
    return climbed(start, centre, lambda x: kl(centre, x)[0], [SIZE] * STEPS)


def climbed_from_grey(row):
    def margin_at_grey(centre):
        [scores] = log_p(nearest_allowed(0.5, centre))
        return np.delete(scores, LABELS[row]).max() - scores[LABELS[row]]

    warped = max((scipy_warp(IMAGES[row], t) for t in TRANSFORMS[row]), key=margin_at_grey)
    sizes = SIZE * JITTER * np.array([1.5, 1.1, 0.7])
    return climbed(nearest_allowed(0.5, warped), warped, lambda x: -log_p(x)[0, LABELS[row]], sizes)


def perturbed(defense, row):
    if defense == "joint":
        return climbed_from_grey(row)
    image = IMAGES[row]
    warped = max((scipy_warp(image, t) for t in TRANSFORMS[row]), key=lambda x: kl(image, x))
    if defense == "all":
        defense = ["linf", "composition", "rt"][min(2, row // (COUNT // 3))]
    if defense == "union":
        return max(noisy(image), warped, key=lambda x: kl(image, x))
    return {"natural": image, "linf": noisy(image), "rt": warped, "composition": noisy(warped)}[
        defense
    ]


def unflatten(vector):
    parts = np.split(vector, np.cumsum([weight.size for weight in WEIGHTS])[:-1])
    return [part.reshape(weight.shape) for part, weight in zip(parts, WEIGHTS, strict=True)]


def flatten(weights):
    return np.concatenate([np.float64(weight).ravel() for weight in weights])


def build(defense):
    network = tiny_networks.smooth(SHAPE, 3)
    network.set_weights(WEIGHTS)
    model = defenses.BY_NAME[defense](network, THREAT, BETA, STEPS, SIZE, weight_decay=DECAY)
    model.compile(keras.optimizers.SGD(1.0))
    return model


@pytest.fixture
def known_start(monkeypatch):
    monkeypatch.setattr(tf.random, "stateless_normal", lambda shape, _: tf.zeros(shape) + START)
    monkeypatch.setattr(
        tf.random, "stateless_uniform", lambda shape, *_, **__: tf.fill(shape, JITTER)
    )


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
@pytest.mark.parametrize("defense", [*PAPER_DEFENSES, "joint"])
def test_loss_and_weight_gradients(defense, xla, known_start):
    examples = np.array([perturbed(defense, row) for row in range(COUNT)])

    def per_example(weights):
        if defense == "joint":
            return -log_p(examples, weights)[np.arange(COUNT), LABELS]
        cross_entropy = -log_p(IMAGES, weights)[np.arange(COUNT), LABELS]
        return cross_entropy + BETA * kl(IMAGES, examples, weights)

    def total(vector):
        return per_example(unflatten(vector)).mean() + DECAY * vector @ vector / 2

    model = build(defense)
    step = tf.function(model.update, jit_compile=xla)
    figures = step(Batch(*map(tf.constant, (IMAGES, LABELS, TRANSFORMS))), tf.constant(0))
    np.testing.assert_allclose(figures["loss"], per_example(WEIGHTS), atol=1e-4)
    update = flatten(WEIGHTS) - flatten(model.network.get_weights())
    np.testing.assert_allclose(update, optimize.approx_fprime(flatten(WEIGHTS), total), atol=1e-4)


@pytest.mark.parametrize("defense", ["union", "composition"])
def test_two_replicas_make_the_update_of_one_device(defense, known_start):
    alone = build(defense)
    alone.update(Batch(*map(tf.constant, (IMAGES, LABELS, TRANSFORMS))), 0)
    strategy = hardware.get_strategy("mirrored")
    with strategy.scope():
        spread = build(defense)
        spread.optimizer.build(spread.network.trainable_weights)
    shares = [slice(0, 3), slice(3, COUNT)]
    batch = strategy.experimental_distribute_values_from_function(
        lambda context: tuple(
            tf.constant(array[shares[context.replica_id_in_sync_group]])
            for array in (IMAGES, LABELS, TRANSFORMS)
        )
    )
    tf.function(lambda: strategy.run(lambda parts: spread.update(Batch(*parts), 0), (batch,)))()
    assert strategy.num_replicas_in_sync == 2
    np.testing.assert_allclose(
        *(flatten(m.network.get_weights()) for m in (spread, alone)), atol=1e-5
    )


@pytest.mark.parametrize(("replicas", "each"), [(1, 8), (8, 1), (4, 2), (2, 4), (3, 5), (2, 6)])
def test_all_keeps_its_thirds_over_the_replicas(replicas, each):
    class Marking(Search):
        def worst_warp_by_kl(self, batch, clean):
            return batch.images + 1, clean

        def pgd_on_kl(self, centres, reference):
            return centres + 10

    model, batch = build("all"), Batch(tf.zeros([each, 1, 1, 1]), tf.zeros([each], tf.int32))
    marks = [
        model.perturb(
            Marking(None, THREAT, 0, 0, 0, None, replica, replicas), batch, tf.zeros([each, 3])
        )
        for replica in range(replicas)
    ]
    third = replicas * each // 3
    expected = [1] * (replicas * each - 2 * third) + [10] * third + [11] * third
    assert sorted(np.ravel(marks)) == expected


def test_steps_and_replicas_draw_differently_and_repeatably():
    model, batch = build("composition"), Batch(tf.constant(IMAGES), tf.constant(LABELS))
    first, again, later, other = (
        model.adversarial(batch, step, replica, 2).numpy()
        for step, replica in [(0, 0), (0, 0), (1, 0), (0, 1)]
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, later)
    assert not np.allclose(first, other)


def test_joint_shows_the_network_no_fixed_set_of_pixel_values():
    black = Batch(tf.zeros([COUNT, *SHAPE]), tf.zeros([COUNT], tf.int32))
    found = build("joint").adversarial(black, 0).numpy().reshape(COUNT, -1)
    assert len(np.unique(found, axis=0)) > COUNT // 2  # Even steps would make them all alike.
    assert 0 <= found.min() < found.max() <= np.float32(THREAT.epsilon)
