"""The richer interface of our own attacks, which share work and run in the pool of slots."""

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Pool
from tf_crobust.attacks.runner import Runner, Stage
from tf_crobust.config import AttackConfig
from tf_crobust.evidence.witnesses import merge
from tf_crobust.models.protocol import Model
from tf_crobust.threat import ThreatModel


class PooledAttack(Attack):
    """A frozen dataclass of settings, with one of three methods.

    `search_block` is for an attack that takes each example on its own, `search` for one that
    shares its budget among them, and `stages` for one that is made of others.
    """

    def cost(self, effort: float) -> float:
        """About how many passes an example costs if it stands, a gradient counting as two."""
        return 0

    def stages(self, runner: Runner, examples: np.ndarray) -> list[Stage]:
        """Attacks the examples, which are places in the runner's images."""
        return [runner.run(self, examples)]

    def search(self, context: Context, examples: np.ndarray) -> Candidates | None:
        """One stage's work. It leaves its breaks in the context, and may return its best points."""
        context.in_blocks(
            examples,
            lambda block: self.search_block(context, examples[block]),
            self.block_size(context),
        )
        return None

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        """Attacks as many examples as `block_size` allows."""
        raise NotImplementedError

    def block_size(self, context: Context) -> int:
        """The most examples in one piece of work, after which a stopped evaluation can resume."""
        return context.block_size()

    def run(
        self, model: Model, images: tf.Tensor, labels: tf.Tensor, threat: ThreatModel
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As any attack's. An example that stands comes back as it was."""
        perturbed, transforms = np.array(images), threat.space.identity(len(images))
        pool = Pool(model, len(images))
        runner = Runner(pool, perturbed, np.asarray(labels, np.int32), threat, AttackConfig())
        found = merge([stage.found for stage in self.stages(runner, np.arange(len(images)))])
        transforms[found.example], perturbed[found.example] = found.transform, found.image
        return tf.constant(transforms), tf.constant(perturbed)
