"""Keras models that wrap any network and train it against a threat."""

from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.certified import Certified
from tf_crobust.defenses.joint import Joint
from tf_crobust.defenses.variants import (
    BY_NAME,
    Natural,
    TradesAll,
    TradesComposition,
    TradesLinf,
    TradesRT,
    TradesUnion,
)

__all__ = [
    "BY_NAME",
    "Certified",
    "Defense",
    "Joint",
    "Natural",
    "TradesAll",
    "TradesComposition",
    "TradesLinf",
    "TradesRT",
    "TradesUnion",
]
