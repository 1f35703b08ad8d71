"""What every attack is, a user's or ours."""

import re

import tensorflow as tf

from tf_crobust.models.protocol import Model
from tf_crobust.threat import ThreatModel


class Attack:
    """Subclass this, and write `run`. Breaks are checked, stored and counted for you.

        class Brighten(cr.Attack):
            threat = "linf"

            def run(self, model, images, labels, threat):
                return tf.zeros([len(images), 3]), tf.minimum(images + threat.epsilon, 1.0)

    Attributes:
        name: its key in the results; by default the class's name, as in `my_attack`.
        threat: the threat that it stays within: `linf` (noise alone, in either norm), `rt`,
            `union` or `composition`. A try that lies outside does not count.
    """

    threat: str = "composition"

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", cls.__name__).lower().strip("_")

    name: str = "attack"

    def run(
        self, model: Model, images: tf.Tensor, labels: tf.Tensor, threat: ThreatModel
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The best try for each example of a batch: its transform, and the perturbed image.

        Args:
            model: `model(images)` gives logits, and can be differentiated by a `tf.GradientTape`.
                With `errors`, only the mistakes that count are left in them.
            images: float32 [N, H, W, C], from 0 to 1.
            labels: int32 [N].
            threat: the budgets.

        Returns:
            Transforms [N, 3], as (degrees, pixels right, pixels down), and images [N, H, W, C]
            that lie within ε of `cr.warp.transformed(images, transforms, threat)`. The
            transforms may also have a column for each further name in `threat.space.names`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a run method.")
