"""Measure a model: load and check it, attack it, prove it, and verify what was found."""

from tf_crobust.evaluation.adversarial import Attacked, attack
from tf_crobust.evaluation.datasets import evaluate_dataset
from tf_crobust.evaluation.logit_stability import measure_stability
from tf_crobust.evaluation.run import certify, evaluate
from tf_crobust.evaluation.verification.verify import Verification, verify

__all__ = [
    "Attacked",
    "Verification",
    "attack",
    "certify",
    "evaluate",
    "evaluate_dataset",
    "measure_stability",
    "verify",
]
