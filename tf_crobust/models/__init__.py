"""Someone's model behind one protocol: a file for each back end, then the probes and bypasses."""

from tf_crobust.models.protocol import Model
from tf_crobust.models.shipped import card, load, names

__all__ = ["Model", "card", "load", "names"]
