import numpy as np
import pytest

import tf_crobust as cr


def trainable(network):
    return sum(int(np.prod(weight.shape)) for weight in network.trainable_weights)


def test_parameter_counts_are_the_published_ones():
    assert trainable(cr.networks.small_cnn((28, 28, 1), 10)) == 312_202
    assert trainable(cr.networks.wide_resnet((32, 32, 3), 10, 16, 4)) == 2_748_890


@pytest.mark.parametrize("name", ["small_cnn", "strided_cnn", "compact_resnet"])
def test_non_square_colour_images_give_float32_logits(name):
    logits = getattr(cr.networks, name)((17, 22, 3), 4)(np.zeros((2, 17, 22, 3), np.float32))
    assert (logits.shape, logits.numpy().dtype) == ((2, 4), np.float32)


def test_impossible_sizes_are_refused():
    with pytest.raises(cr.UserError, match="depth"):
        cr.networks.wide_resnet((32, 32, 3), 10, depth=33)
    with pytest.raises(cr.UserError, match="16×16"):
        cr.networks.small_cnn((8, 8, 1), 10)
