"""Keras models that wrap any network and train it against a threat."""

from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.certified import Certified
from tf_crobust.defenses.joint import Joint
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.defenses.variants import (
    BY_NAME,
    Natural,
    TradesAll,
    TradesComposition,
    TradesLinf,
    TradesRT,
    TradesUnion,
    named,
)

__all__ = [
    "BY_NAME",
    "Batch",
    "Certified",
    "Defense",
    "Joint",
    "Natural",
    "Search",
    "TradesAll",
    "TradesComposition",
    "TradesLinf",
    "TradesRT",
    "TradesUnion",
    "named",
]
