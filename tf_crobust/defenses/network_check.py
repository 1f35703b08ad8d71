"""Check a user's network before training: the wrong pixels or labels would ruin its weights."""

import dataclasses

import keras
import numpy as np

from tf_crobust.config import ModelConfig
from tf_crobust.data.classes import Classes
from tf_crobust.defenses import adapting
from tf_crobust.errors import UserError
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.examination import examined
from tf_crobust.models.protocol import Loaded
from tf_crobust.networks.input_scale import stated_for


def refuse_unfit(
    model: Loaded,
    config: ModelConfig,
    sample: tuple[np.ndarray, np.ndarray],
    classes: Classes | None = None,
    may_be_untrained: bool = True,
) -> Classifier:
    """As an evaluation would, but a wrong order of classes stops it even if that was stated."""
    known = stated_for(model.network) if model.network else ModelConfig()
    stated = {name: value for name, value in vars(known).items() if value}
    if not model.record and not (config.states_scale or config.channel_order):
        config = dataclasses.replace(config, **stated)
    classifier = examined(model, config, *sample, classes, may_be_untrained=may_be_untrained)
    for finding in classifier.findings:
        if finding.kind == "permuted_classes":
            raise UserError(f"{finding.text} Training would undo what it has learnt.")
    return classifier


def refuse_unadapted(network: keras.Model, original: Classifier) -> None:
    """Without an Input, a network could not be examined when its defence was made."""
    if original.head == "probabilities" and adapting.original_of(network) is network:
        raise UserError("The network's probabilities went unnoticed: build it with an Input.")
    if original.config.input_range == 255 and not stated_for(network).states_scale:
        raise UserError(
            "The network first divides by 255, but its shape is unknown: build it with an Input."
        )
