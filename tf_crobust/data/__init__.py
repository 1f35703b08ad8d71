"""Sources of labelled images, and the tf.data pipeline that feeds training."""

from tf_crobust.data.examples import Examples, InMemory, Source
from tf_crobust.data.pipeline import Pipeline
from tf_crobust.data.sources import open_source

__all__ = ["Examples", "InMemory", "Pipeline", "Source", "open_source"]
