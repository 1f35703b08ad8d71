"""Keras models that take pixels in [0, 1] and return float32 logits."""

from tf_crobust.networks.centring import centring_cnn, steep_centring_cnn
from tf_crobust.networks.convolutional import half_width_cnn, small_cnn, strided_cnn
from tf_crobust.networks.input_scale import with_input_scale
from tf_crobust.networks.interval import centred_interval_cnn, interval_cnn, wide_interval_cnn
from tf_crobust.networks.logits import Logits
from tf_crobust.networks.pooled import pooled_resnet, small_pooled_resnet
from tf_crobust.networks.residual import compact_resnet, wide_resnet
from tf_crobust.networks.window import CentredWindow

__all__ = [
    "CentredWindow",
    "Logits",
    "centred_interval_cnn",
    "centring_cnn",
    "compact_resnet",
    "half_width_cnn",
    "interval_cnn",
    "pooled_resnet",
    "small_cnn",
    "small_pooled_resnet",
    "steep_centring_cnn",
    "strided_cnn",
    "wide_interval_cnn",
    "wide_resnet",
    "with_input_scale",
]
