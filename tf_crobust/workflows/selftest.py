"""Check a machine: a training step, an attack and a proof must come out as they do on its CPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import networks
from tf_crobust.config import DataConfig
from tf_crobust.data import open_source
from tf_crobust.data.arrays import as_unit
from tf_crobust.defenses import Batch, Joint
from tf_crobust.evaluation import evaluate
from tf_crobust.models import shipped
from tf_crobust.report.tables import Table
from tf_crobust.runtime import hardware
from tf_crobust.threat import ThreatModel

_MODEL, _EXAMPLES = "mnist_certified_small_noise", 16
# Signed steps turn a difference in rounding into another adversarial image, so these are loose.
_TOLERANCES = {"Training step": 0.1, "Attack": 1 / _EXAMPLES, "Proofs": 1 / _EXAMPLES}


def selftest() -> tuple[bool, str]:
    """Whether this process's devices agree with the CPU, and a table that shows it."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, _hide_accelerators) as other:
        expected = other.submit(outcomes)
        differences = compared(outcomes(), expected.result())
    passes = {name: bool(value <= _TOLERANCES[name]) for name, value in differences.items()}
    rows = [
        [name, f"{value:.2%}", f"{_TOLERANCES[name]:.2%}", "agrees" if passes[name] else "DIFFERS"]
        for name, value in differences.items()
    ]
    return all(passes.values()), str(Table(["Against the CPU", "Difference", "Allowed", ""], rows))


def outcomes() -> dict[str, np.ndarray]:
    """The change of the weights in one step, and each example's verdicts."""
    images, labels = open_source(DataConfig("mnist_5k")).first("test", _EXAMPLES)
    keras.utils.set_random_seed(0)
    with tf.device("CPU"):  # Another device may draw other weights from the same seed.
        start = networks.small_cnn(images.shape[1:], 10).get_weights()
    # One step that crosses the whole budget leaves nothing to the device's own random draws.
    model = Joint(
        networks.small_cnn(images.shape[1:], 10, 0.0),
        ThreatModel(0.1),
        pgd_steps=1,
        pgd_step_size=0.5,
    )
    model.network.set_weights(start)
    model.compile(keras.optimizers.SGD(0.1))
    model.optimizer.build(model.network.trainable_weights)
    transforms = np.resize(model.threat.space.spread(_EXAMPLES), (_EXAMPLES, 1, 3))
    batch = Batch(*map(tf.constant, (as_unit(images), labels, transforms)))
    with hardware.full_precision():
        tf.function(lambda: model.update(batch, tf.constant(0), model.uses_xla))()
    pairs = zip(model.network.get_weights(), start, strict=True)
    options: dict[str, Any] = {
        "threats": ["composition"],
        "certify": True,
        "attack_proved": True,
        "cells": 2000,
    }
    threat = ThreatModel(0.15, 5, 0.5)
    found = evaluate(
        shipped.load(_MODEL), images, labels, threat, effort=0.1, input_range=1, **options
    )
    return {
        "Training step": np.concatenate([(new - old).ravel() for new, old in pairs]),
        "Attack": found.verdicts["robust_composition"],
        "Proofs": found.verdicts["certified_composition"],
    }


def compared(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> dict[str, float]:
    """The share of verdicts that differ, or the relative distance between two updates."""
    return {
        name: float(
            np.mean(values != expected[name])
            if values.dtype == bool
            else np.linalg.norm(values - expected[name]) / np.linalg.norm(expected[name])
        )
        for name, values in found.items()
    }


def _hide_accelerators() -> None:
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
