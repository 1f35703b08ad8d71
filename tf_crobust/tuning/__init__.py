"""Search for β with keras-tuner."""

from tf_crobust.tuning.hypermodel import BetaHyperModel
from tf_crobust.tuning.search import Winner, tune

__all__ = ["BetaHyperModel", "Winner", "tune"]
