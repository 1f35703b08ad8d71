"""The `fast` and `paper` recipes: what a run uses wherever its config says nothing."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.config import TrainConfig
from tf_crobust.defenses import Joint
from tf_crobust.defenses.base import EPSILON_RAMP_SHARE
from tf_crobust.errors import UserError
from tf_crobust.runtime import compat
from tf_crobust.training.optimizer import MATRIX_RATE_SHARE, OrthogonalAdam, ProportionalAdam

# The fast recipe trains for about this many images, within these epochs.
_FAST_IMAGES, _JOINT_IMAGES, _FAST_EPOCHS = 120_000, 240_000, (2, 30)
_CERTIFIED_IMAGES, _CERTIFIED_EPOCHS = 1_200_000, (2, 100)
_WARM_UP_SHARE = 0.05


def fill_in(config: TrainConfig, image_shape: tuple[int, ...], train_size: int) -> TrainConfig:
    """The config with the recipe's value in each field that was None.

    Grey images get the settings for MNIST, and colour ones those for CIFAR-10.
    """
    colour = image_shape[2] > 1
    digit_like = not colour and 16 <= min(image_shape[:2]) <= max(image_shape[:2]) <= 64
    epsilon = config.threat.epsilon
    recipe: dict[str, Any] = {"random_crop": colour, "random_flip": colour}
    if config.recipe == "fast":
        joint = config.defense == "joint"
        steps = config.pgd_steps or (Joint.usual_pgd_steps if joint else 5)
        epochs = round((_JOINT_IMAGES if joint else _FAST_IMAGES) / train_size)
        recipe |= {
            "network": "small_cnn" if digit_like else "compact_resnet",
            "epochs": min(max(epochs, _FAST_EPOCHS[0]), _FAST_EPOCHS[1]),
            "batch_size": 64,
            "learning_rate": 5e-4 if config.init_from else 5e-3,
            "weight_decay": 0.0,
            "pgd_steps": steps,
            "pgd_step_size": epsilon * min(1.0, 5 / 3 / steps),
        }
        if config.defense == "certified":
            fewest, most = _CERTIFIED_EPOCHS
            epochs = min(max(round(_CERTIFIED_IMAGES / train_size), fewest), most)
            recipe |= {"network": "interval_cnn", "epochs": epochs, "batch_size": 128}
    elif config.defense == "certified":
        raise UserError("The paper has no recipe for the certified defence: leave out --recipe.")
    else:
        recipe |= {
            "network": "small_cnn" if digit_like else "wrn-34-10",
            "epochs": 76 if colour else 100,
            "batch_size": 128,
            "learning_rate": 0.1 if colour else 0.01,
            "weight_decay": 2e-4 if colour else 0.0,
            "pgd_steps": 10 if colour else 40,
            # 0.007 and 0.01 at the paper's budgets, and in proportion at others.
            "pgd_step_size": round(epsilon * (7 / 31 if colour else 1 / 30), 12),
        }
    unset = {name: value for name, value in recipe.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **unset)


def dropout_rate(config: TrainConfig) -> float:
    """That of `small_cnn`, which only the paper's long recipe needs."""
    return 0.5 if config.recipe == "paper" else 0.0


def epsilon_ramp_steps(config: TrainConfig, total_steps: int) -> int:
    """A model that is fine-tuned can meet the whole budget at once."""
    ramps = config.recipe == "fast" and config.init_from is None
    return round(EPSILON_RAMP_SHARE * total_steps) if ramps else 0


class WarmUpCosine(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that rises briefly, and then falls to zero along a cosine."""

    def __init__(self, peak: float, total_steps: int) -> None:
        self.peak, self.total_steps = peak, total_steps

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        done = tf.cast(step, tf.float32)
        warm_up = tf.minimum(1.0, (done + 1) / max(1.0, _WARM_UP_SHARE * self.total_steps))
        return self.peak * warm_up * (1 + tf.cos(math.pi * done / self.total_steps)) / 2

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of the schedule."""
        return {"peak": self.peak, "total_steps": self.total_steps}


def learning_rate_schedule(config: TrainConfig, colour: bool, total_steps: int) -> Any:
    """The recipe's learning rate at each step."""
    assert config.learning_rate is not None
    if config.defense == "certified":
        return WarmUpCosine(config.learning_rate, total_steps)
    if config.recipe == "fast":
        return WarmUpCosine(config.learning_rate / MATRIX_RATE_SHARE, total_steps)
    # The rate falls as these epochs begin, counting from 1; a shorter run keeps the proportions.
    drops, epochs = ((75,), 76) if colour else ((55, 75, 90), 100)
    return keras.optimizers.schedules.PiecewiseConstantDecay(
        [max(0, (drop - 1) * total_steps // epochs - 1) for drop in drops],
        [config.learning_rate * 0.1**fallen for fallen in range(len(drops) + 1)],
    )


def make_optimizer(config: TrainConfig, schedule: Any) -> keras.optimizers.Optimizer:
    """The recipe's optimiser."""
    if config.defense == "certified":
        return ProportionalAdam(schedule, beta_2=0.99, **compat.optimizer_options())
    if config.recipe == "fast":
        return OrthogonalAdam(schedule, **compat.optimizer_options())
    return keras.optimizers.SGD(schedule, momentum=0.9, **compat.optimizer_options())
