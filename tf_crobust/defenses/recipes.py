"""The recipes. Each defence lists those that can train it in `recipes`."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.config import TrainConfig
from tf_crobust.defenses.optimizer import MATRIX_RATE_SHARE, OrthogonalAdam
from tf_crobust.defenses.search import default_step_size
from tf_crobust.runtime import compat

# The share of a run over which ε grows, unless the user says otherwise.
EPSILON_RAMP_SHARE = 0.3
_WARM_UP_SHARE = 0.05
_POOLED = ("pooled_resnet", "small_pooled_resnet")
_SMALL_NOISE = 8 / 255
# With fewer training images, large batches would leave too few steps.
_MANY_IMAGES = 10_000


def looks_like_digits(image_shape: tuple[int, ...]) -> bool:
    """Whether images are grey, with 16 to 64 pixels a side."""
    return image_shape[2] == 1 and 16 <= min(image_shape[:2]) <= max(image_shape[:2]) <= 64


class WarmUpCosine(keras.optimizers.schedules.LearningRateSchedule):
    """A cosine decay over the whole run, multiplied by a short linear warm-up.

    Keras's CosineDecay starts its cosine after the warm-up, so it would change resumed runs.
    """

    def __init__(self, peak: float, total_steps: int) -> None:
        self.peak, self.total_steps = peak, total_steps

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        done = tf.cast(step, tf.float32)
        warm_up = tf.minimum(1.0, (done + 1) / max(1.0, _WARM_UP_SHARE * self.total_steps))
        return self.peak * warm_up * (1 + tf.cos(math.pi * done / self.total_steps)) / 2

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of the schedule."""
        return {"peak": self.peak, "total_steps": self.total_steps}


class Trapezoid(WarmUpCosine):
    """Rises for 50 steps, stays level, and falls evenly over the last 60% of the run."""

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        done = tf.cast(step, tf.float32)
        falling = (1 - done / self.total_steps) / 0.6
        return self.peak * tf.minimum(1.0, tf.minimum((done + 1) / 50, falling))


@dataclasses.dataclass(frozen=True)
class FastRecipe:
    """Muon and Adam on about `images` images, in 2 to `most_epochs` epochs.

    Args:
        pgd_steps: for digits, and wherever the noise is large.
        takes_one_step: whether the loss has a gradient at the image itself, which KL has not.
    """

    images: int = 120_000
    most_epochs: int = 30
    batch_size: int = 64
    pgd_steps: int = 5
    takes_one_step: bool = False
    # Whether a run evens its classes, and changes its course when it collapses.
    adapts = True

    def ramp_share(self, config: TrainConfig) -> float:
        """The share of the run over which ε grows."""
        return 0.2 if config.network in _POOLED else EPSILON_RAMP_SHARE

    def defaults(self, config: TrainConfig, shape: tuple[int, ...], size: int) -> dict[str, Any]:
        """A value for each open setting, for `size` training images of that shape."""
        values = self._common_defaults(config, size)
        if looks_like_digits(shape):
            return values
        return values | {
            "network": _POOLED[0],
            "batch_size": 128 if size >= _MANY_IMAGES else self.batch_size,
            "learning_rate": 5e-4 if config.init_from else 3e-3,
            # With one step there is no clean image, and the warps already move the others.
            "random_crop": shape[2] > 1
            and not (self.takes_one_step and config.threat.max_translation),
            **self._lean_search(config),
        }

    def _common_defaults(self, config: TrainConfig, size: int) -> dict[str, Any]:
        return {
            "network": "small_cnn",
            "epochs": min(max(round(self.images / size), 2), self.most_epochs),
            "batch_size": self.batch_size,
            "learning_rate": 5e-4 if config.init_from else 5e-3,
            "weight_decay": 0.0,
            **_noise_search(config, self.pgd_steps),
        }

    def _lean_search(self, config: TrainConfig) -> dict[str, Any]:
        """Within small noise the loss is nearly linear, and further steps find little more."""
        threat, steps = config.threat, self.pgd_steps
        if threat.norm == "linf" and threat.epsilon <= _SMALL_NOISE:
            steps = 1 if self.takes_one_step else 2 if threat.epsilon <= _SMALL_NOISE / 2 else 3
        return {"rt_draws": 2 if steps == 1 else 3, **_noise_search(config, steps)}

    def optimizer(
        self, config: TrainConfig, shape: tuple[int, ...], total_steps: int
    ) -> keras.optimizers.Optimizer:
        """The optimiser, with a schedule that peaks at the config's rate."""
        assert config.learning_rate is not None
        peak, options = config.learning_rate / MATRIX_RATE_SHARE, compat.optimizer_options()
        if config.network not in _POOLED or config.init_from:
            return OrthogonalAdam(WarmUpCosine(peak, total_steps), **options)
        # Behind batch norm, kernels that never decayed would grow until no step could turn them.
        options |= {"beta_2": 0.99, "iterations_of_muon": 3, "kernel_decay": 0.4}
        return OrthogonalAdam(Trapezoid(peak, total_steps), **options)


@dataclasses.dataclass(frozen=True)
class FineTuningRecipe(FastRecipe):
    """For a trained network. It spends less on each search, so that it can see more images."""

    images: int = 400_000

    def defaults(self, config: TrainConfig, shape: tuple[int, ...], size: int) -> dict[str, Any]:
        """A value for each open setting, for `size` training images of that shape."""
        return super().defaults(config, shape, size) | {
            "batch_size": self.batch_size,
            "learning_rate": 2e-3,
            **self._lean_search(config),
            # The warps already vary the images, and a mirror image may be of another class.
            **dict.fromkeys(("random_crop", "random_flip"), False),
        }


def _noise_search(config: TrainConfig, usual_steps: int) -> dict[str, Any]:
    steps = config.pgd_steps or usual_steps
    return {"pgd_steps": steps, "pgd_step_size": default_step_size(config.threat.epsilon, steps)}


class PaperRecipe:
    """The paper's SGD. Grey images get its settings for MNIST, and colour ones CIFAR-10's."""

    adapts = False

    def ramp_share(self, config: TrainConfig) -> float:
        """ε is whole from the first step."""
        return 0.0

    def defaults(self, config: TrainConfig, shape: tuple[int, ...], size: int) -> dict[str, Any]:
        """A value for each open setting, for `size` training images of that shape."""
        colour = shape[2] > 1
        return {
            "network": "small_cnn" if looks_like_digits(shape) else "wrn-34-10",
            "epochs": 76 if colour else 100,
            "batch_size": 128,
            "learning_rate": 0.1 if colour else 0.01,
            "weight_decay": 2e-4 if colour else 0.0,
            "pgd_steps": 10 if colour else 40,
            # 0.007 and 0.01 at the paper's budgets, and in proportion at others.
            "pgd_step_size": round(config.threat.epsilon * (7 / 31 if colour else 1 / 30), 12),
        }

    def schedule(self, rate: float, colour: bool, total_steps: int) -> Any:
        """The learning rate at each step. A shorter run keeps the paper's proportions."""
        # The rate falls as these epochs begin, counting from 1.
        drops, epochs = ((75,), 76) if colour else ((55, 75, 90), 100)
        return keras.optimizers.schedules.PiecewiseConstantDecay(
            [max(0, (drop - 1) * total_steps // epochs - 1) for drop in drops],
            [rate * 0.1**fallen for fallen in range(len(drops) + 1)],
        )

    def optimizer(
        self, config: TrainConfig, shape: tuple[int, ...], total_steps: int
    ) -> keras.optimizers.Optimizer:
        """The optimiser, with a schedule that starts at the config's rate."""
        assert config.learning_rate is not None
        schedule = self.schedule(config.learning_rate, shape[2] > 1, total_steps)
        return keras.optimizers.SGD(schedule, momentum=0.9, **compat.optimizer_options())


Recipe = FastRecipe | PaperRecipe
