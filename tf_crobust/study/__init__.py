"""The paper's experiment: a grid of defences, each trained, attacked and put in one table."""

from tf_crobust.study.forecast import estimate
from tf_crobust.study.run import run_study

__all__ = ["estimate", "run_study"]
