"""Measure a model: load and check it, attack it, and prove each break."""

from tf_crobust.evaluation.datasets import evaluate_dataset
from tf_crobust.evaluation.logit_stability import measure_stability
from tf_crobust.evaluation.run import evaluate
from tf_crobust.evaluation.verification import Verification, verify

__all__ = ["Verification", "evaluate", "evaluate_dataset", "measure_stability", "verify"]
