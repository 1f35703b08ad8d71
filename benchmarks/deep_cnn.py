"""Train an ordinary CNN of eleven layers on CIFAR-10, with no thought for robustness or proofs."""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

PATH = Path(__file__).parent / "models" / "cifar10_deep_cnn.keras"


def deep_cnn() -> keras.Model:
    stack = [keras.Input((32, 32, 3))]
    for filters in (16, 32, 64, 64):
        for _ in range(2):
            convolution = layers.Conv2D(filters, 3, padding="same", use_bias=False)
            stack += [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        stack.append(layers.MaxPooling2D())
    hidden = [layers.Dense(units, "relu") for units in (128, 64)]
    return keras.Sequential([*stack, layers.Flatten(), *hidden, layers.Dense(10)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", required=True)
    data = np.load(parser.parse_args().cifar10)
    keras.utils.set_random_seed(0)
    network, rate = deep_cnn(), keras.optimizers.schedules.CosineDecay(0.003, 2 * 50_000 // 64)
    network.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
    network.fit(np.float32(data["x_train"]) / 255, data["y_train"], 64, epochs=2, verbose=2)
    keras.Sequential([keras.Input((32, 32, 3)), *network.layers]).save(PATH)


if __name__ == "__main__":
    main()
