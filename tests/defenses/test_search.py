import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tf_crobust.defenses.search import Search


@pytest.mark.parametrize("xla", [False, True])
def test_compiled_pgd_through_max_pooling_raises_each_windows_brightest_pixel(xla):
    def logits_of(images):
        brightness = tf.reduce_sum(tf.nn.max_pool2d(images, 2, 2, "VALID"), [1, 2])
        return tf.pad(brightness, [[0, 0], [1, 0]])

    search = Search(logits_of, cr.ThreatModel(0.25), 0.25, 0.1, 3, tf.constant([0, 0]))
    climb = tf.function(lambda x: search.pgd(x, x, lambda z: z[:, 1]), jit_compile=xla)
    windows = np.random.default_rng(0).uniform(0, 0.7, (5, 3, 2, 3, 2)).astype(np.float32)
    brightest = windows == windows.max((2, 4), keepdims=True)
    found = climb(windows.reshape(5, 6, 6, 1)).numpy().reshape(windows.shape)
    np.testing.assert_allclose(found, windows + 0.25 * brightest, atol=1e-6)
