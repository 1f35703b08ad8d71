"""The chroma of a colour: its I and Q in NTSC's YIQ, which leave its luma Y alone."""

import numpy as np

from tf_crobust.threat.late import Tensor, tf

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
# From RGB to RGB: the chroma alone, and the chroma after a quarter turn from I towards Q.
CHROMA, TURNED_CHROMA = (
    np.linalg.solve(_TO_YIQ, np.array(rows) @ _TO_YIQ)
    for rows in ([[0, 0, 0], [0, 1, 0], [0, 0, 1]], [[0, 0, 0], [0, 0, -1], [0, 1, 0]])
)


def matrices(*terms: tuple[Tensor, np.ndarray]) -> Tensor:
    """The sum of factors [N, 1], each times its matrix: [N, 3, 3]."""
    return sum(factor[..., None] * tf.constant(matrix, factor.dtype) for factor, matrix in terms)


def recoloured(images: Tensor, matrix: Tensor) -> Tensor:
    """Each image's pixels times its own matrix [N, 3, 3]."""
    pixels = tf.reshape(images, [-1, images.shape[1] * images.shape[2], 3])
    return tf.reshape(tf.matmul(pixels, matrix, transpose_b=True), [-1, *images.shape[1:]])


def recoloured_ranges(low: Tensor, high: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest that `recoloured` gives for images from `low` to `high`."""
    middle, reach = recoloured((low + high) / 2, matrix), recoloured((high - low) / 2, abs(matrix))
    return middle - reach, middle + reach
