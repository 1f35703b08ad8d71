"""Every sample of a cell's transforms and noise lies within the prover's and checker's bounds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from keras import layers

import tf_crobust as cr
from tests import support
from tests.proofs.bounds import by_each_method
from tf_crobust import warp
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.checker import replay as checker
from tf_crobust.proofs.checker.pixels import cell_bounds
from tf_crobust.proofs.prover import pixels
from tf_crobust.proofs.prover.prover import Prover

RT = cr.ThreatModel(0).space
CORNERS = np.array(np.meshgrid(*[[-1, 1]] * 3)).reshape(3, -1).T


def inside(rng, centre, radii, count):
    return centre + radii * np.vstack([CORNERS, rng.uniform(-1, 1, (count, 3))])


def ranges(image, centre, radii, fill, window):
    cell = (tf.constant([part], tf.float32) for part in (centre, radii))
    return [
        side[0].numpy()
        for side in pixels.pixel_ranges(image[None], *cell, fill, window, RT.families)
    ]


@pytest.mark.parametrize(("shape", "fill"), [((7, 12, 1), 0.0), ((11, 6, 3), 0.6)])
@given(seed=st.integers(0, 10**6), size=st.sampled_from([0, 0.01, 0.1, 0.3, 2]))
def test_pixel_ranges_hold_every_warp_in_their_cell(shape, fill, seed, size):
    rng = np.random.default_rng(seed)
    image = np.float32(rng.random(shape).round(seed % 2 * 3))
    centre, radii = rng.uniform(-1, 1, 3) * [180, 5, 5], rng.random(3) * [10, 1, 1] * size
    transforms = inside(rng, centre, radii, 40)
    warped = [support.scipy_warp(image, transform, fill) for transform in transforms]
    warped += list(warp.warp(np.repeat(image[None], len(transforms), 0), transforms, fill))
    ours = ranges(image, centre, radii, fill, 4)
    checked = cell_bounds(image, centre[None], radii[None], fill, RT)[0][:, 0]
    for low, high in (ours, checked):
        assert (low - 5e-7 <= np.min(warped, axis=0)).all()
        assert (np.max(warped, axis=0) <= high + 5e-7).all()
    if pixels.window_for(radii, shape, RT) <= 4:
        np.testing.assert_allclose(ours, checked, atol=1e-4)


@pytest.mark.parametrize("radii", [(0.9375, 0.09375, 0.1875), (1.875, 0.1875, 0.375)])
def test_the_prover_and_the_checker_agree_on_reads_far_beyond_the_frame(radii):
    """A wider box may have a lower linear bound, which the checker could then not confirm."""
    rng = np.random.default_rng(0)
    image, centres = rng.random((28, 28, 1), np.float32), rng.uniform(-1, 1, (200, 3)) * [30, 3, 3]
    cells = centres, np.tile(radii, (200, 1))
    window = pixels.window_for(radii, image.shape, RT)
    ours = pixels.pixel_ranges(image[None], *map(np.float32, cells), 0.4, window, RT.families)
    np.testing.assert_allclose(ours, cell_bounds(image, *cells, 0.4, RT)[0], atol=1e-4)


def test_pixel_ranges_of_a_pure_shift_are_exact():
    image = np.random.default_rng(0).random((7, 12, 1), np.float32)
    shifts = [(0, dx, dy) for dx in (0.7, 1, 1.3) for dy in (-2.1, -2, -1.7)]
    warped = [support.scipy_warp(image, shift) for shift in shifts]
    low, high = ranges(image, [0, 1, -1.9], [0, 0.3, 0.2], 0.0, 4)
    np.testing.assert_allclose([low, high], [np.min(warped, 0), np.max(warped, 0)], atol=1e-4)


def plain(images):
    hidden = layers.Conv2D(4, (3, 2), 2, "same", activation="relu")(layers.Rescaling(-2, 1)(images))
    hidden = layers.MaxPooling2D(3, 2, "same")(layers.Conv2D(3, 2, padding="same")(hidden))
    hidden = layers.Dense(8)(layers.Dropout(0.5)(layers.Flatten()(layers.LeakyReLU(0.2)(hidden))))
    return layers.Softmax()(layers.Dense(4)(layers.ReLU(max_value=0.5)(hidden)))


def residual(images):
    stem = layers.Conv2D(3, 3, use_bias=False)(layers.ZeroPadding2D(((1, 0), (2, 1)))(images))
    inner = [layers.BatchNormalization(), layers.Activation("relu")]
    block = keras.Sequential([*inner, layers.Conv2D(3, 2, dilation_rate=2, padding="same")])
    hidden = layers.ReLU()(layers.Add()([stem, block(stem)]))
    hidden = layers.SpatialDropout2D(0.5)(layers.AveragePooling2D(3, 2, "same")(hidden))
    pools = [layers.GlobalAveragePooling2D()(hidden), layers.GlobalMaxPooling2D()(hidden)]
    return layers.BatchNormalization()(layers.Dense(4)(layers.Add()(pools)))


def rearranged(images):
    hidden = layers.Normalization(mean=0.4, variance=0.1, axis=None)(layers.Identity()(images))
    hidden = layers.Permute((2, 1, 3))(layers.Cropping2D(((1, 0), (0, 2)))(hidden))
    hidden = layers.Reshape((-1, 2))(layers.Dense(2, "relu6")(hidden))
    hidden = layers.Dense(6, "relu")(layers.Flatten()(layers.Dense(3, "relu")(hidden)))
    return layers.Dense(4)(hidden)


def joined(images):
    left = layers.DepthwiseConv2D(2, depth_multiplier=2, activation="relu")(images)
    right = layers.Conv2D(3, 2, groups=3)(layers.PReLU(shared_axes=[1, 2])(images))
    hidden = layers.Concatenate()([left, layers.Subtract()([right, left[..., :3]])])
    hidden = layers.ReLU(0.7, 1.5)(layers.UpSampling2D((1, 2))(hidden[:, 1:, ::2]))
    return layers.Dense(4)(layers.Flatten()(0.3 - hidden))


BUILDERS = {joined: (6, 7, 3), plain: (7, 12, 1), residual: (11, 6, 3), rearranged: (7, 12, 1)}


def built(builder):
    images = keras.Input(BUILDERS[builder])
    return keras.Model(images, builder(images))


@pytest.mark.parametrize(
    ("builder", "norm"), [(plain, "linf"), (residual, "linf"), (rearranged, "l2"), (joined, "l2")]
)
def test_margins_of_random_networks_lie_within_every_bound(builder, norm):
    network, shape, gains = built(builder), BUILDERS[builder], []
    rng = np.random.default_rng(0)
    for weight in network.weights:
        drawn = rng.normal(0, 0.4, weight.shape)
        weight.assign(np.float32(abs(drawn) + 0.1 if "variance" in weight.name else drawn))
    program = support.program_of(network)
    prover, again = Prover(program), checker.Checker(program)
    logits_of = keras.Model(network.inputs, network.layers[-1 - (builder is plain)].output)
    logits_of, noise = tf.function(logits_of), cr.ThreatModel(0, norm=norm).noise

    @example(2, 0.3)
    @example(4, 0.3)
    @given(st.integers(0, 10**6), st.sampled_from([0, 0.003, 0.03, 0.3]))
    def check(seed, size):
        rng = np.random.default_rng(seed)
        image, label = rng.random(shape, np.float32), seed % 4
        centre, radii = rng.uniform(-1, 1, 3) * [30, 2, 2], rng.random(3) * [5, 1, 1] * size
        radii *= norm == "linf" or seed % 2
        claim = Claim(image, label, RT, size * rng.random() * (3 if norm == "l2" else 1), 0.0, norm)
        warped = np.float32([support.scipy_warp(image, t) for t in inside(rng, centre, radii, 56)])
        points, sampled = tf.constant(warped), -np.inf
        for _ in range(4):  # Steps towards the worst noise come far nearer a bound than draws.
            with tf.GradientTape() as tape:
                tape.watch(points)
                logits = logits_of(points)
                margins = tf.gather(
                    logits - logits[:, label, None], np.delete(range(4), label), axis=1
                )
                worst = tf.reduce_max(margins, axis=1)
            sampled = max(sampled, np.max(margins))
            step = claim.epsilon * noise.steepest(tape.gradient(worst, points))
            points = tf.clip_by_value(warped + step, 0, 1)
        cell = CellBatch.around(centre[None], radii)
        bounds, checked = by_each_method(prover, again, claim, cell, steps=seed % 3)
        assert sampled <= min(*bounds, *checked)
        assert size or max(bounds) < sampled + 0.05 * (1 + np.abs(logits).max())
        assert (checked <= bounds).all(), "The checker must confirm whatever the prover proves."
        # The proofs of earlier releases hold on these.
        for refined in (False, True):
            assert sampled <= again._on_intervals(claim, cell, 0, refined, -np.inf)[2]
        gains.append([bounds[2] - bounds[0], bounds[3] - bounds[2]])

    check()
    assert (np.min(gains, axis=0) < -0.01)[: 1 if builder is joined else 2].all(), (
        "Each method must sometimes beat the last."
    )
