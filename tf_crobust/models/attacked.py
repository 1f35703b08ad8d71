"""Make of a model the copy that attacks can do their best on."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import losses, norms
from tf_crobust.models import graphs
from tf_crobust.models.adapter import agree
from tf_crobust.models.classifier import TINY, Classifier
from tf_crobust.models.half_precision import in_bfloat16
from tf_crobust.models.protocol import Model, Scores
from tf_crobust.runtime import hardware, steps
from tf_crobust.runtime.batching import traced
from tf_crobust.threat import ThreatModel

# bfloat16 is used if its errors stay below this share of what one step gains.
_QUICK_ERROR_SHARE = 0.25


def model_for_attacks(classifier: Classifier, threat: ThreatModel, quick: bool = False) -> Model:
    """With the logits recovered, and steps without a gradient bypassed where that helps.

    Args:
        quick: also make a copy in bfloat16.
    """
    flat, sample, warnings = classifier.flat, classifier.sample, classifier.warnings
    if flat is not None and not classifier.randomised:
        is_true = agree(
            classifier.run(classifier.graph, sample), classifier.run(flat, sample), 1e-2
        )
        flat = flat if is_true else None
    if flat is not None and graphs.computes_in_half(flat):
        warnings.append(
            "The model computes in half precision, so verdicts near the boundary may differ "
            "on other hardware; export it in float32."
        )
    headless = graphs.without_head(flat) if flat is not None else None
    if classifier.head != "logits":
        warnings.append(_warning_of_head(classifier.head, headless is not None))

    def logits_of(graph: Any) -> Scores:
        return _logits_of(classifier, graph or classifier.graph, headless is not None)

    flat = headless or flat
    stepped = _margins_around_a_step(classifier, logits_of(flat), threat)
    if flat is not None and (bypassed := graphs.with_bypasses(flat)):
        detoured = _margins_around_a_step(classifier, logits_of(bypassed[0]), threat)
        if detoured is not None and (stepped is None or detoured[1].mean() >= stepped[1].mean()):
            if bypassed[1] and (stepped is None or detoured[1].mean() > stepped[1].mean()):
                warnings.append(
                    f"The model has steps with no useful gradient ({', '.join(bypassed[1])}). The "
                    "attacks bypassed them, and each break was confirmed on the model as given."
                )
            flat, stepped = bypassed[0], detoured
    logits = logits_of(flat)
    attacked = logits if stepped is not None else lambda images: tf.stop_gradient(logits(images))
    compiles = hardware.wants_xla() and (
        _margins_around_a_step(classifier, attacked, threat, xla=True) is not None
    )
    model = dataclasses.replace(classifier.judge(), logits=attacked, compiles=compiles)
    if not quick or stepped is None or classifier.randomised:
        return model
    graph = in_bfloat16(flat) if flat is not None else classifier.adapter.trace_quick()
    return _with_quick(model, classifier, logits_of(graph), threat, stepped) if graph else model


def _with_quick(
    model: Model, classifier: Classifier, quick: Scores, threat: ThreatModel, exact: np.ndarray
) -> Model:
    """The model with `quick` beside it, if that reads the margins and steers nearly as well."""
    rough = _margins_around_a_step(classifier, quick, threat)
    if rough is None:
        return model
    error, gain = abs(rough[0] - exact[0]).max(), (exact[1] - exact[0]).mean()
    lost = (exact[1] - rough[1]).mean()
    if not max(error, lost) <= _QUICK_ERROR_SHARE * gain:
        return model
    return dataclasses.replace(model, quick_logits=quick, quick_error=2 * float(error))


def _warning_of_head(head: str, is_removed: bool) -> str:
    return f"The model returns {head.replace('_', '-')} in place of logits. " + (
        "The attacks used the logits behind them."
        if is_removed
        else "The attacks used their logarithms, which fail where they saturate; export the "
        "logits if you can."
    )


def _logits_of(classifier: Classifier, graph: Any, is_headless: bool) -> Scores:
    head = "logits" if is_headless else classifier.head

    def logits(images: tf.Tensor) -> tf.Tensor:
        scores = tf.ensure_shape(graph(images), [None, classifier.graph.outputs[0].shape[1]])
        if head == "probabilities":
            both = scores if scores.shape[1] > 1 else tf.concat([1 - scores, scores], axis=1)
            return tf.math.log(both + TINY)
        if head == "log_probabilities":
            return tf.where(scores == -np.inf, np.float32(np.log(TINY)), scores)
        return scores if scores.shape[1] > 1 else tf.pad(scores, [[0, 0], [1, 0]])

    return lambda images: classifier.in_data_order(logits(images))


def _margins_around_a_step(
    classifier: Classifier, logits_of: Scores, threat: ThreatModel, xla: bool = False
) -> np.ndarray | None:
    """[2, N]: before and after one step of ε on a sample. None if there is no gradient to give."""

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits, [slope] = steps.scaled_gradients(
            logits_of, lambda z: losses.margin(z, labels), [images]
        )
        moved = images + threat.epsilon * norms.BY_NAME[threat.norm].steepest(slope)
        after = logits_of(tf.clip_by_value(moved, 0.0, 1.0))
        return tf.stack([losses.margin(logits, labels), losses.margin(after, labels)], axis=1)

    sample = classifier.sample, classifier.sample_labels
    try:
        margins = classifier.run(traced(step, xla), *sample, kind="gradient")
    except (LookupError, ValueError, TypeError, tf.errors.OpError):
        return None
    classifier.passes.add(forward=len(margins))
    return np.nan_to_num(margins.T, posinf=0)
