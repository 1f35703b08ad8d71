"""Small real data, small models, and independent arithmetic to check the product against."""

import contextlib
import functools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from scipy import ndimage
from sklearn.neural_network import MLPClassifier

import tf_crobust as cr
from tf_crobust import defenses
from tf_crobust.models.keras import graphs
from tf_crobust.proofs.checker import replay as checker
from tf_crobust.proofs.codes import LEAF
from tf_crobust.proofs.readers import tensorflow_graph

ROOT = Path(__file__).parents[1]
SHAPE = (14, 14, 1)
THREAT = cr.ThreatModel(0.04, 12, 0.5)
THREAT_FLAGS = ["--epsilon=0.04", "--max_rotation=12", "--max_translation=0.5"]
NETWORK = "tests.tiny_networks:with_dropout_and_batch_norm"


@functools.cache
def digits(split="test", count=40):
    """MNIST digits at half size, as uint8."""
    images, labels = cr.data.open_source(cr.DataConfig("mnist_5k")).read(split, 0, count)
    return images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)).round().astype(np.uint8), labels


def save_digits(path):
    (x_train, y_train), (x_test, y_test) = digits("train", 440), digits()
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


@functools.cache
def digit_weights():
    images, labels = digits("train", 2000)
    fitted = MLPClassifier([24], solver="lbfgs", alpha=3, max_iter=60, random_state=0)
    fitted.fit(images.reshape(len(images), -1) / 255, labels)
    pairs = zip(fitted.coefs_, fitted.intercepts_, strict=True)
    return [array.astype(np.float32) for pair in pairs for array in pair]


def digit_logits(images):
    """The digit classifier, in whatever arithmetic `images` brings."""
    w1, b1, w2, b2 = digit_weights()
    if isinstance(images, np.ndarray):
        return np.maximum(images.reshape(len(images), -1) @ w1 + b1, 0) @ w2 + b2
    import tensorflow as tf

    return tf.nn.relu(tf.reshape(images, [-1, len(w1)]) @ w1 + b1) @ w2 + b2


def digit_network(before=(), after=(), shape=SHAPE):
    layers = keras.layers
    body = [layers.Flatten(), layers.Dense(24, "relu"), layers.Dense(10)]
    network = keras.Sequential([keras.Input(shape), *before, *body, *after])
    network.set_weights(digit_weights())
    return network


@contextlib.contextmanager
def unoptimised():
    """These graphs run for less time than TensorFlow would spend on optimising them."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def evaluate(model=digit_logits, attacks=("pgd",), threat=THREAT, **options):
    with unoptimised():
        return cr.evaluate(model, *digits(), threat, attacks, **{"effort": 0.05, **options})


def scipy_warp(image, transform, fill=0.0):
    """By `affine_transform`, which the product does not use."""
    theta, dx, dy = np.float64(transform)
    cos, sin = np.cos(np.radians(theta)), np.sin(np.radians(theta))
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    centre = np.array([(image.shape[0] - 1) / 2, (image.shape[1] - 1) / 2, 0])
    offset = centre - matrix @ (centre + [dy, dx, 0])
    return ndimage.affine_transform(
        np.asarray(image, np.float64), matrix, offset, order=1, mode="grid-constant", cval=fill
    )


def train_config(dataset, **changes):
    settings = {
        "network": NETWORK,
        "epochs": 2,
        "batch_size": 40,
        "learning_rate": 0.005,
        "validation_examples": 40,
        "precision": "float32",
        "threat": THREAT,
    }
    taken = defenses.named(changes.get("defense", "all")).settings
    settings |= {name: value for name, value in (("beta", 1.0), ("pgd_steps", 2)) if name in taken}
    data = dataset if isinstance(dataset, cr.DataConfig) else cr.DataConfig(dataset)
    return cr.TrainConfig(data, **{**settings, **changes})


def train_flags(dataset, folder, epochs=2, verb="train"):
    """The flags for the run that `train_config` describes."""
    return [
        *(f"--dataset={dataset}", f"--output_dir={folder}", f"--network={NETWORK}"),
        *(f"--epochs={epochs}", "--batch_size=40", "--pgd_steps=2", "--learning_rate=0.005"),
        *("--validation_examples=40", "--precision=float32", *THREAT_FLAGS),
        *(["--beta=1"] if verb == "train" else []),
    ]


def weights_of(run_dir):
    return keras.models.load_model(Path(run_dir, "model.keras")).get_weights()


def assert_same_arrays(actual, expected, atol=0.0):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol)


def program_of(network, shape=None):
    """What the prover reads from a function of pixels."""
    spec = tf.TensorSpec([None, *(shape or network.input_shape[1:])])
    traced = tf.function(lambda images: network(images), autograph=False).get_concrete_function(
        spec
    )
    return tensorflow_graph.program_of(graphs.frozen(traced), 2)


def leaves_of(tree, ends):
    levels = checker.levels_of(tree, ends)
    return [cells.take(nodes == LEAF) for cells, nodes, _ in levels]


@contextlib.contextmanager
def eagerly():
    """For a function that would be compiled anew for each of many small cases."""
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(False)
