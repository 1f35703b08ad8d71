"""Make of a model the copy that attacks can do their best on."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.findings import Finding, note
from tf_crobust.models.classifier import TINY, Classifier
from tf_crobust.models.keras import graphs
from tf_crobust.models.keras.half_precision import in_bfloat16
from tf_crobust.models.keras.winograd_graph import with_winograd
from tf_crobust.models.outputs import agree
from tf_crobust.models.protocol import Copies, Guide, Head, Model, Scores
from tf_crobust.runtime import hardware, steps
from tf_crobust.runtime.batching import traced
from tf_crobust.threat import ThreatModel
from tf_crobust.threat.family import all_compile

# bfloat16 is used if its errors stay below this share of what one step gains.
_QUICK_ERROR_SHARE = 0.25


def model_for_attacks(classifier: Classifier, threat: ThreatModel, quick: bool = False) -> Model:
    """With the logits recovered, and steps without a gradient bypassed where that helps.

    Args:
        quick: also make a copy in bfloat16.
    """
    copies, findings = _copies_of(classifier), classifier.findings
    is_headless = copies.head is not None
    if classifier.head != "logits":
        findings.append(note("head", _note_on_head(classifier.head, is_headless)))
    if copies.no_gradient:
        text = f"The model cannot be differentiated: {copies.no_gradient}."
        findings.append(Finding("no_gradient", text))
    saturates = bool(copies.head and copies.head.is_sigmoid and classifier.num_outputs > 1)
    can_tie = saturates or bool(copies.head and not copies.head.is_exact)
    if classifier.threshold:
        saturates, can_tie = False, can_tie or classifier.threshold.can_tie

    def logits_of(scores: Scores) -> Scores:
        logits = _logits_of(classifier, scores, copies.head)
        return _with_ties_of(classifier, logits) if can_tie else logits

    logits = logits_of(copies.plain)
    stepped, is_bypassing = _margins_around_a_step(classifier, logits, threat), False
    if copies.bypassing:
        bypassing = logits_of(copies.bypassing)
        detoured = _margins_around_a_step(classifier, bypassing, threat)
        if detoured is not None and (stepped is None or detoured[1].mean() >= stepped[1].mean()):
            if copies.steps and (stepped is None or detoured[1].mean() > stepped[1].mean()):
                text = (
                    f"The model has steps with no useful gradient ({', '.join(copies.steps)}). The "
                    "attacks bypassed them, and each break was confirmed on the model as given."
                )
                findings.append(Finding("bypassed_steps", text))
            logits, stepped, is_bypassing = bypassing, detoured, True
    attacked = logits if stepped is not None else lambda images: tf.stop_gradient(logits(images))
    compiles = hardware.wants_xla() and (
        all_compile(threat.families)
        and _margins_around_a_step(classifier, attacked, threat, xla=True) is not None
    )
    guides = _towards_saturation(attacked, compiles) if saturates else ()
    model = dataclasses.replace(
        classifier.judge(), logits=attacked, compiles=compiles, guides=guides
    )
    if not quick or stepped is None or classifier.randomised:
        return model
    halved = copies.quick(is_bypassing)
    return _with_quick(model, classifier, logits_of(halved), threat, stepped) if halved else model


def _copies_of(classifier: Classifier) -> Copies:
    """As functions of our pixels."""
    adapter, flat, sample = classifier.adapter, classifier.flat, classifier.sample
    if adapter.model.copies:
        rows = np.resize(sample, (adapter.fixed_batch or max(2, len(sample)), *sample.shape[1:]))
        return adapter.model.copies(adapter.prepare(tf.constant(rows)).numpy()).after(
            adapter.prepare
        )
    if flat is None or not (
        classifier.randomised
        or agree(classifier.run(classifier.graph, sample), classifier.run(flat, sample), 1e-2)
    ):
        return Copies(classifier.graph)
    if graphs.computes_in_half(flat):
        text = (
            "The model computes in half precision, so verdicts near the boundary may differ "
            "on other hardware; export it in float32."
        )
        classifier.findings.append(Finding("half_precision", text))
    plain, head = graphs.up_to_logits(flat)
    bypassing, bypassed = graphs.with_bypasses(plain) or (None, [])
    if bypassing and not bypassed:  # It differs only in how SiLU's gradient is worked out.
        plain, bypassing = bypassing, None
    return Copies(
        _with_fewer_products(classifier, plain),
        bypassing and _with_fewer_products(classifier, bypassing),
        bypassed,
        lambda chosen: in_bfloat16(bypassing if chosen else plain),
        head,
    )


def _with_fewer_products(classifier: Classifier, flat: Any) -> Any:
    """The graph by Winograd's method, unless the model magnifies that method's rounding."""
    tiled = None if classifier.randomised else with_winograd(flat)
    if tiled is None:
        return flat
    given, rewritten = (classifier.run(copy, classifier.sample) for copy in (flat, tiled))
    return tiled if agree(given, rewritten) else flat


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


def _note_on_head(head: str, is_removed: bool) -> str:
    used = "the logits behind them" if is_removed else "their logarithms"
    return (
        f"The model returns {head.replace('_', '-')} in place of logits. The attacks used {used}."
    )


def _logits_of(classifier: Classifier, copy: Scores, removed: Head | None) -> Scores:
    head, threshold = "logits" if removed else classifier.head, classifier.threshold
    # A threshold looks at class 1's probability alone, and two sigmoids need not add up to 1.
    is_alone = threshold and (removed.is_sigmoid if removed else head == "probabilities")

    def logits(images: tf.Tensor) -> tf.Tensor:
        scores = tf.reshape(copy(images), [-1, classifier.num_outputs])
        scores = scores[:, -1:] if is_alone else scores
        if head == "probabilities":
            both = scores if scores.shape[1] > 1 else tf.concat([1 - scores, scores], axis=1)
            return tf.math.log(both + TINY)
        if head == "log_probabilities":
            return tf.where(scores == -np.inf, np.float32(np.log(TINY)), scores)
        return scores if scores.shape[1] > 1 else tf.pad(scores, [[0, 0], [1, 0]])

    finished = threshold.shifted if threshold else classifier.in_data_order
    return lambda images: finished(logits(images))


def _with_ties_of(classifier: Classifier, logits_of: Scores) -> Scores:
    """Logits that tie wherever the model's own scores do, with the slopes of the plain ones."""

    def logits(images: tf.Tensor) -> tf.Tensor:
        plain, scores = logits_of(images), tf.stop_gradient(classifier.decide(images))
        is_top, fixed = scores == tf.reduce_max(scores, 1, True), tf.stop_gradient(plain)
        return tf.where(is_top, tf.reduce_max(fixed, 1, True), fixed) + (plain - fixed)

    return logits


def _towards_saturation(logits_of: Scores, compiles: bool) -> tuple[Guide, ...]:
    """Two sigmoids tie where a rival's rounds to 1, and where the winner's rounds to 0."""

    def moving(winner: bool) -> Scores:
        def logits(images: tf.Tensor) -> tf.Tensor:
            plain = logits_of(images)
            is_winner = plain == tf.reduce_max(plain, 1, True)
            return tf.where(is_winner == winner, plain, tf.stop_gradient(plain))

        return logits

    return Guide("rising", moving(False), compiles), Guide("falling", moving(True), compiles)


def _margins_around_a_step(
    classifier: Classifier, logits_of: Scores, threat: ThreatModel, xla: bool = False
) -> np.ndarray | None:
    """[2, N]: before and after one step of ε on a sample. None if there is no gradient to give."""

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits, [slope] = steps.scaled_gradients(
            logits_of, lambda z: losses.margin(z, labels), [images]
        )
        moved = images + threat.epsilon * threat.noise.steepest(slope)
        after = logits_of(tf.clip_by_value(moved, 0.0, 1.0))
        return tf.stack([losses.margin(logits, labels), losses.margin(after, labels)], axis=1)

    sample = classifier.sample, classifier.sample_labels
    try:
        margins = classifier.run(traced(step, xla), *sample, kind="gradient")
    except (LookupError, ValueError, TypeError, tf.errors.OpError):
        return None
    classifier.passes.add(forward=len(margins))
    return np.nan_to_num(margins.T, posinf=0)
