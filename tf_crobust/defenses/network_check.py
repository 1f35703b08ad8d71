"""Check a user's network before training: the wrong pixels or labels would ruin its weights."""

import keras
import numpy as np

from tf_crobust.errors import UserError
from tf_crobust.models import conventions
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.networks.input_scale import stated_for

EXAMPLES = 256
_IN_PYTHON = "In Python, a defence takes the same options."


def refuse_unfit(network: keras.Model, images: np.ndarray, labels: np.ndarray) -> None:
    """Stops unless the network takes pixels from 0 to 1, and gives logits for these labels."""
    stated = stated_for(network)
    classifier = Classifier(load(network), stated, images, labels)
    if classifier.adapter.input_dtype.is_integer:
        raise UserError(
            f"The network takes {classifier.adapter.input_dtype.name}, through which no gradient "
            "passes: build it with an Input of floats."
        )
    if classifier.head == "probabilities":
        raise UserError("The network's probabilities went unnoticed: build it with an Input.")
    if classifier.config != stated:
        raise UserError(
            "The network first divides by 255, but its shape is unknown: build it with an Input."
        )
    if better := classifier.better_convention(may_be_untrained=True):
        flags, finding = better
        if flags.startswith(("--input", "--channel_order", "--background", "--channels")):
            raise UserError(f"{finding} {conventions.remedy(flags)} {_IN_PYTHON}")
        raise UserError(f"{finding} Training would undo what it has learnt: renumber the labels.")
