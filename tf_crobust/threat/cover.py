"""Cover: a mid-grey square within the frame. A pixel under its edge is covered in part."""

from collections.abc import Sequence

from tf_crobust.threat.affine import AffineImages
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor, tf

GREY = 0.5
_ROUNDING = 1e-6  # How far float32 may misplace an edge, as a share of the image's side.
# A search tries places this share of the square's side apart, and up to so many along an axis.
_SPACING, _MOST_PLACES = 1 / 3, 64


class Cover(BuiltIn):
    """It comes right after the resampling.

    Its side is a share of the image's shorter side. Its place runs from −1, where it touches the
    left or the top of the frame, to 1, where it touches the right or the bottom.
    """

    setting, order = "max_cover", 4
    summary = "cover up to {percent:g}%"
    wording = "cover a square of up to {percent:g}% of its shorter side"
    labels = {"cover": "Side of a cover in the middle", "cover_x": "Across", "cover_y": "Down"}
    unit, places = "%", ("cover_x", "cover_y")
    is_signed = is_smooth = treats_places_alike = False

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [side / 2] * 3

    def stops(self, limit: float, image_shape: Sequence[int]) -> tuple[int, ...]:
        """Three sides, and places so near that the largest square overlaps itself."""
        side = limit * min(image_shape[:2])
        room = (size - side for size in image_shape[1::-1])
        spacing = max(1, side * _SPACING)
        return 3, *(min(round(pixels / spacing), _MOST_PLACES) + 1 for pixels in room)

    def in_words(self, *values: float) -> str:
        return f"a cover of {self.amount(values[0])}"

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images + _covered(images, parameters, parameters) * (GREY - images)

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each pixel is covered no less than by all the squares, and no more than by any."""
        shares = _least_and_most(low, least, greatest)
        lows, highs = ([end + share * (GREY - end) for share in shares] for end in (low, high))
        return tf.minimum(*lows), tf.maximum(*highs)

    def affine(self, images: AffineImages, centres: Tensor, radii: Tensor) -> AffineImages:
        """Its edges are not smooth, so what they do goes to the radius."""
        least, most = _least_and_most(images.centre, centres - radii, centres + radii)
        kept, contrast = 1 - (least + most) / 2, images.centre - GREY
        radius = kept * images.radius + (most - least) / 2 * (abs(contrast) + images.reach)
        return AffineImages(GREY + kept * contrast, images.carried(kept.__mul__), radius)


def _least_and_most(images: Tensor, least: Tensor, greatest: Tensor) -> tuple[Tensor, Tensor]:
    inner = _covered(images, greatest, least, -_ROUNDING)
    return inner, _covered(images, least, greatest, _ROUNDING)


def _covered(images: Tensor, first: Tensor, last: Tensor, slack: float = 0.0) -> Tensor:
    """Each pixel's share that lies from the place of `first` to that of `last`: [N, H, W, 1].

    The side is that of `last`. A larger square reaches farther both ways from the same place.
    """
    height, width = images.shape[1:3]
    side = tf.maximum(last[:, :1], 0.0) * min(height, width)

    def along(column: int, size: int) -> Tensor:
        start, end = ((1 + rows[:, column, None]) / 2 * (size - side) for rows in (first, last))
        start, end = start - slack * size, end + side + slack * size
        edges = tf.range(size, dtype=images.dtype)
        return tf.nn.relu(tf.minimum(edges + 1, end) - tf.maximum(edges, start))

    return along(2, height)[:, :, None, None] * along(1, width)[:, None, :, None]
