"""What the attacker may do: the threats, the norms of noise, and the families of transforms.

Flags are checked against it before TensorFlow loads, so its modules import that only on first use.
"""

from tf_crobust.threat.family import Transform
from tf_crobust.threat.kinds import THREATS, Threat
from tf_crobust.threat.model import NORMS, ThreatModel, resolve_threat
from tf_crobust.threat.space import TransformSpace

__all__ = [
    "NORMS",
    "THREATS",
    "Threat",
    "ThreatModel",
    "Transform",
    "TransformSpace",
    "resolve_threat",
]
