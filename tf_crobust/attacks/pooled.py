"""The richer interface of our own attacks, which share work and run in the pool of slots."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Pool
from tf_crobust.attacks.runner import Runner, Stage
from tf_crobust.attacks.witnesses import merge
from tf_crobust.config import AttackConfig
from tf_crobust.models.protocol import Model
from tf_crobust.threat import ThreatModel


class Unsearched(NamedTuple):
    """What a search returns if it could not look for a break of some examples, and why."""

    examples: np.ndarray
    cause: str


class PooledAttack(Attack):
    """A frozen dataclass of settings, with `search`, or with `stages` if it is made of others."""

    def cost(self, effort: float) -> float:
        """About how many passes an example costs if it stands, a gradient counting as two."""
        return 0

    def stages(self, runner: Runner, examples: np.ndarray) -> list[Stage]:
        """Attacks the examples, which are places in the runner's images."""
        return [runner.run(self, examples)]

    def search(self, context: Context, examples: np.ndarray, *shared: Any) -> Any:
        """One stage's work. It leaves its breaks in the context."""
        raise NotImplementedError

    def run(
        self, model: Model, images: tf.Tensor, labels: tf.Tensor, threat: ThreatModel
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As any attack's. An example that stands comes back as it was."""
        perturbed, transforms = np.array(images), np.zeros((len(images), 3), np.float32)
        pool = Pool(model, len(images))
        runner = Runner(pool, perturbed, np.asarray(labels, np.int32), threat, AttackConfig())
        stages = self.stages(runner, np.arange(len(images)))
        found = merge([stage.found for stage in stages], perturbed.shape[1:])
        transforms[found.example], perturbed[found.example] = found.transform, found.image
        return tf.constant(transforms), tf.constant(perturbed)
