"""Resumable, distributed training runs."""

from tf_crobust.training.run import export_run, train

__all__ = ["export_run", "train"]
