"""Networks for `--network=module:function`."""

import keras
from keras import layers


def with_dropout_and_batch_norm(input_shape, num_classes):
    hidden = [layers.Dense(24, use_bias=False), layers.BatchNormalization(momentum=0.8)]
    head = [layers.ReLU(), layers.Dropout(0.1), layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), *hidden, *head])


def smooth(input_shape, num_classes):
    body = [layers.Flatten(), layers.Dense(6, "tanh"), layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *body])
