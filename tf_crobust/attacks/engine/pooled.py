"""The richer interface of our own attacks, which share work and run in the pool of slots."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.engine.pool import Pool, slots_for
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data import held
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.examination import examined
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Model
from tf_crobust.threat import ThreatModel


class PooledAttack(Attack):
    """A frozen dataclass of settings, with one of three methods.

    `search_block` is for an attack that takes each example on its own, `search` for one that
    shares its budget among them, and `stages` for one that is made of others.

    Attributes:
        is_separable: no example's outcome depends on another's, so that a stage that ran on more
            examples serves as well.
    """

    is_separable = False

    def cost(self, effort: float) -> float:
        """About how many passes an example costs if it stands, a gradient counting as two."""
        return 0

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        """Attacks the examples, which are places in the runner's images. `name` is the stage's."""
        return [runner.run(self, examples, name)]

    def search(self, stage: Stage, examples: np.ndarray) -> Any:
        """One stage's work. It leaves its breaks in the stage, and returns its `outcome`."""
        stage.in_blocks(
            examples,
            lambda block: self.search_block(stage, examples[block]),
            self.block_size(stage),
        )

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        """Attacks as many examples as `block_size` allows."""
        raise NotImplementedError

    def block_size(self, stage: Stage) -> int:
        """The most examples in one piece of work, after which a stopped evaluation can resume."""
        return stage.block_size()

    def run(
        self, model: Any, images: Any, labels: Any, threat: ThreatModel
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As any attack's. It also takes any model, arrays or loader that `cr.evaluate` does."""
        images, labels = held.labelled(images, labels)
        if not isinstance(model, Model):
            classifier = examined(load(model), ModelConfig(), images, labels)
            model = model_for_attacks(classifier, threat)
        config, best = AttackConfig(), Strongest(images, len(threat.space.names))
        pool = Pool(model, slots_for(config.batch_size, images.shape))
        runner = Runner(pool, images, labels, threat, config, strongest=best)
        for stage in self.stages(runner, np.arange(len(images))):
            best.offer(stage.found, np.inf)
        return tf.constant(best.transforms), tf.constant(best.images)
