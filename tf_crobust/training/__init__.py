"""Resumable, distributed training runs."""

from tf_crobust.training.exports import export_run
from tf_crobust.training.run import train

__all__ = ["export_run", "train"]
