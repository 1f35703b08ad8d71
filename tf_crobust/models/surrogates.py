"""A second model whose gradients guide the attacks. It may or may not share the input flags."""

import dataclasses
from typing import Any

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError
from tf_crobust.findings import Finding
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded


def load_like(surrogate: Any, config: ModelConfig) -> Loaded:
    """By the model's signature if the surrogate has it too, else by its own."""
    try:
        return load(surrogate, config.signature, config.output_key)
    except UserError:
        return load(surrogate)


def classifier_of(surrogate: Loaded, model: Classifier, *data: Any) -> Classifier:
    """The surrogate under the model's flags, unless it does clearly better without them."""
    config = model.config
    outputs_alone = ModelConfig(
        output_key=config.output_key, background_class=config.background_class
    )
    inputs_alone = dataclasses.replace(config, output_key=None)
    readings, errors = [], []
    for flags in dict.fromkeys([config, inputs_alone, outputs_alone, ModelConfig()]):
        try:
            readings.append(Classifier(surrogate, flags, *data))
        except UserError as error:
            errors.append(error)
    if not readings:
        raise UserError(f"--surrogate: {errors[0]}")
    best, *others = readings
    for other in others:
        # One of our own runs is known to take plain pixels.
        if surrogate.record or other.sample_fit().clearly_beats(best.sample_fit()):
            best = other
    if best.num_classes != model.num_classes:
        raise UserError("--surrogate must have the same classes as the model.")
    if (accuracy := best.sample_fit().right.mean()) < model.sample_fit().right.mean() / 2:
        text = f"It is right on only {accuracy:.0%} of a sample, so it guides badly."
        best.findings.append(Finding("poor_surrogate", text))
    return best


def findings_of(surrogate: Classifier | None) -> list[Finding]:
    """The surrogate's findings, marked as being about it."""
    findings = surrogate.findings if surrogate else []
    return [dataclasses.replace(each, text=f"Of the surrogate: {each.text}") for each in findings]
