"""The paper's theorem, by experiment: no linear classifier withstands the composition."""

from tf_crobust.theory.distribution import Distribution
from tf_crobust.theory.experiment import Outcome, as_text, run_theory
from tf_crobust.theory.linear import accuracy, fit, worst_margin

__all__ = ["Distribution", "Outcome", "accuracy", "as_text", "fit", "run_theory", "worst_margin"]
