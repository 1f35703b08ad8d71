import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.support import scipy_warp
from tf_crobust import warp
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.threat import ThreatModel

TRANSFORMS = st.tuples(st.floats(-180, 180), st.floats(-12, 12), st.floats(-12, 12))
SHAPES = st.tuples(st.integers(1, 11), st.integers(1, 11), st.sampled_from([1, 3]))


def picture(shape):
    return np.random.default_rng(0).random(shape, np.float32)


@given(SHAPES, TRANSFORMS, st.floats(0, 1))
def test_every_warp_agrees_with_scipy(shape, transform, fill):
    image, transform = picture(shape), np.float32(transform)
    expected = scipy_warp(image, transform, fill)
    on_host = warp.warp_on_host(tf.constant(image[None]), tf.constant(transform[None, None]), fill)
    np.testing.assert_allclose(warp.warp(image[None], [transform], fill)[0], expected, atol=2e-5)
    np.testing.assert_allclose(on_host[0, 0], expected, atol=2e-5)
    np.testing.assert_allclose(
        reference_warp(image, transform, ThreatModel(0, fill=fill)), expected, atol=1e-7
    )


def test_it_turns_counter_clockwise_then_moves_right_and_down():
    image = picture((7, 7, 1))
    expected = np.pad(np.rot90(image), [(1, 0), (2, 0), (0, 0)])[:7, :7]
    np.testing.assert_allclose(warp.warp(image[None], [[90, 2, 1]])[0], expected, atol=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_gradients_match_finite_differences_of_scipy(xla):
    image, transform = picture((6, 9, 3)), np.float32([17, 0.7, -1.2])
    weights, nudge = np.random.default_rng(1).normal(size=(2, 6, 9, 3)).astype(np.float32)

    @tf.function(jit_compile=xla)
    def gradients(images, transforms):
        with tf.GradientTape() as tape:
            tape.watch([images, transforms])
            total = tf.reduce_sum(weights * warp.warp(images, transforms))
        return [tf.convert_to_tensor(g)[0] for g in tape.gradient(total, [images, transforms])]

    def change(d_image, d_transform):
        moved = scipy_warp(image + 1e-6 * np.float64(d_image), transform + 1e-6 * d_transform)
        return (weights * (moved - scipy_warp(image, transform))).sum() / 1e-6

    by_pixel, by_transform = gradients(image[None], transform[None])
    assert np.sum(by_pixel * nudge) == pytest.approx(change(nudge, np.zeros(3)), rel=1e-3)
    np.testing.assert_allclose(by_transform, [change(0, axis) for axis in np.eye(3)], rtol=1e-3)


@pytest.mark.parametrize(("spread", "at_a_limit"), [(1, 0), (2, 0.5), (4, 0.75)])
def test_spread_draws_pile_up_at_the_limits(spread, at_a_limit):
    threat = ThreatModel(0, 20, 2)
    shares = warp.sample_transforms(threat, [1, 2], 1000, 4, spread).numpy() / threat.space.high
    assert np.abs(shares).max() <= 1
    assert np.mean(shares) == pytest.approx(0, abs=0.03)
    assert np.mean(np.abs(shares) == 1) == pytest.approx(at_a_limit, abs=0.02)


@given(st.floats(0, 90), st.floats(0, 5))
def test_blurring_transforms_stay_within_the_limits_and_halfway_between_pixels(turn, shift):
    threat, chosen = ThreatModel(0, turn, shift), np.arange(20) % 2 == 0
    drawn = warp.sample_transforms(threat, [1, 2], 20, 3, 2.0).numpy()
    moved = np.asarray(warp.blurring(drawn, threat, chosen))
    assert (np.abs(moved) <= threat.space.high).all()
    np.testing.assert_array_equal(moved[~chosen], drawn[~chosen])
    if shift < 0.5:
        np.testing.assert_array_equal(moved, drawn)
    else:
        assert (moved[chosen, :, 1:] % 1 == 0.5).all()


@pytest.mark.skipif(not warp.has_addons(), reason="needs the addons environment")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_addons_does_the_host_warps_and_agrees_with_ours(monkeypatch):
    import tensorflow_addons as tfa

    images = picture((1, 9, 12, 3))
    turned = tfa.image.rotate(images, np.radians(25), "bilinear")
    moved = tfa.image.translate(images, [1.5, -2.25], "bilinear")
    np.testing.assert_allclose(warp.warp(images, [[25, 0, 0]]), turned, atol=1e-5)
    np.testing.assert_allclose(warp.warp(images, [[0, 1.5, -2.25]]), moved, atol=1e-5)
    calls, real = [], tfa.image.transform
    monkeypatch.setattr(tfa.image, "transform", lambda *a, **k: calls.append(1) or real(*a, **k))
    warp.warp_on_host(tf.constant(images), tf.zeros([1, 2, 3]))
    assert calls == [1]
