import keras
import numpy as np
import pytest
from scipy import ndimage

import tf_crobust as cr


def trainable(network):
    return sum(int(np.prod(weight.shape)) for weight in network.trainable_weights)


def test_parameter_counts_are_the_published_ones():
    assert trainable(cr.networks.small_cnn((28, 28, 1), 10)) == 312_202
    assert trainable(cr.networks.wide_resnet((32, 32, 3), 10, 16, 4)) == 2_748_890


@pytest.mark.parametrize(
    "name",
    ["small_cnn", "half_width_cnn", "strided_cnn", "compact_resnet"]
    + ["pooled_resnet", "small_pooled_resnet"],
)
def test_non_square_colour_images_give_float32_logits(name):
    logits = getattr(cr.networks, name)((17, 22, 3), 4)(np.zeros((2, 17, 22, 3), np.float32))
    assert (logits.shape, logits.numpy().dtype) == ((2, 4), np.float32)


def test_impossible_sizes_are_refused():
    with pytest.raises(cr.UserError, match="depth"):
        cr.networks.wide_resnet((32, 32, 3), 10, depth=33)
    with pytest.raises(cr.UserError, match="16×16"):
        cr.networks.small_cnn((8, 8, 1), 10)
    with pytest.raises(cr.UserError, match="grey"):
        cr.networks.centring_cnn((32, 32, 3), 10)


@pytest.mark.parametrize(("name", "ink"), [("centring_cnn", 0.7), ("steep_centring_cnn", 1.0)])
def test_only_the_steep_ramp_reads_a_faint_stroke_as_solid(name, ink):
    network = getattr(cr.networks, name)((28, 28, 1), 10)
    window = keras.Model(network.input, network.get_layer("window").output)
    faint = np.full((1, 28, 28, 1), 0.58, np.float32)
    assert window(faint).numpy().mean() == pytest.approx(ink, abs=0.02)


@pytest.mark.parametrize(
    ("name", "shape"), [("centring_cnn", (28, 28)), ("steep_centring_cnn", (26, 40))]
)
def test_centring_undoes_shifts_and_noise_on_black_and_white(name, shape):
    network = getattr(cr.networks, name)((*shape, 1), 10)
    window = keras.Model(network.input, network.get_layer("window").output)
    random = np.random.default_rng(0)
    image = np.zeros(shape, np.float32)
    top, left = shape[0] // 2 - 6, shape[1] // 2 - 6
    image[top : top + 12, left : left + 12] = random.random((12, 12)) < 0.7
    moved = np.stack([np.roll(image, random.integers(-3, 4, 2), (0, 1)) for _ in range(8)])
    noisy = np.clip(moved + random.uniform(-0.3, 0.3, moved.shape), 0, 1).astype(np.float32)
    for seen in window(noisy[..., None]).numpy()[..., 0]:
        assert ndimage.center_of_mass(np.maximum(seen, 0)) == pytest.approx((10.5, 10.5), abs=0.25)
