"""Per-example losses of logits [..., K], in float32. The caller reduces them."""

import tensorflow as tf

FAR_BELOW = -1e30


def kl_divergence(reference: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(softmax(reference) ‖ softmax(logits))."""
    log_p, log_q = tf.nn.log_softmax(reference), tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.exp(log_p) * (log_p - log_q), axis=-1)


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Minus the logarithm of the true class's probability."""
    return -_pick(tf.nn.log_softmax(logits), labels)


def generalised_cross_entropy(logits: tf.Tensor, labels: tf.Tensor, exponent: float) -> tf.Tensor:
    """(1 − p^exponent) / exponent, which is cross-entropy at 0 (Zhang and Sabuncu, 2018).

    It is bounded, so an example that is far from right pulls on the network very little.
    """
    loss = cross_entropy(logits, labels)
    return -tf.math.expm1(-exponent * loss) / exponent if exponent else loss


def log_odds_against(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """log((1 − p) / p) of the true class.

    Cross-entropy is the softplus of this, so their gradients point the same way; but this one
    does not round to zero on a confident model.
    """
    return tf.reduce_logsumexp(_wrong(logits, labels), axis=-1) - _pick(logits, labels)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The best wrong logit less the true one; infinite where any logit is not finite.

    An image is correct only if this is below zero.
    """
    gap = tf.reduce_max(_wrong(logits, labels), axis=-1) - _pick(logits, labels)
    return tf.where(tf.reduce_all(tf.math.is_finite(logits), axis=-1), gap, float("inf"))


def rival(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The wrong class of highest logit."""
    return tf.argmax(_wrong(logits, labels), axis=-1, output_type=tf.int32)


def targeted_margin(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The target's logit less the true one."""
    return _pick(logits, targets) - _pick(logits, labels)


def targeted_dlr(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The targeted margin over the spread of the top logits; undivided under four classes."""
    return targeted_margin(logits, labels, targets) / dlr_scale(logits)


def dlr_scale(logits: tf.Tensor) -> tf.Tensor:
    """The spread of the top logits, by which the DLR loss divides; 1 under four classes."""
    if logits.shape[-1] < 4:
        return tf.constant(1.0)
    top = tf.math.top_k(logits, 4).values
    return top[..., 0] - (top[..., 2] + top[..., 3]) / 2 + 1e-12


def _is_class(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.range(tf.shape(logits)[-1]), tf.cast(classes, tf.int32)[..., None])


def _pick(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is_class(logits, classes), logits, 0.0), axis=-1)


def _wrong(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.where(_is_class(logits, labels), FAR_BELOW, logits)
