"""Convolution and pooling of pictures [..., H, W, C, N], and their transposes.

With the batch last, each is a few matrix products on views, and a part of a picture is a slice.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tf_crobust.proofs.program import Padding, Pair

Crop = tuple[slice, ...]
# A product with fewer columns, or fewer terms to a sum, than this is slow.
_FEW_COLUMNS, _FEW_TERMS = 8, 32


class Sliding(NamedTuple):
    """Windows of a size that slide over a padded picture with these sides."""

    sides: tuple[int, ...]
    size: tuple[int, ...]
    strides: Pair
    padding: Padding

    def cropped(self, crop: Crop) -> tuple["Sliding", Crop]:
        """The windows of a part of the output, and the part of the picture that they read."""
        reads, padding = [], []
        for part, side, size, stride, (before, _) in zip(crop, *self, strict=True):
            start, stop = part.start * stride - before, (part.stop - 1) * stride - before + size
            first = min(max(start, 0), side - 1)
            reads.append(slice(first, max(min(stop, side), first + 1)))
            padding.append((first - start, stop - reads[-1].stop))
        sides = tuple(part.stop - part.start for part in reads)
        return self._replace(sides=sides, padding=(padding[0], padding[1])), tuple(reads)

    def windows(self, values: np.ndarray) -> np.ndarray:
        """A view [..., H, W, height, width, C, N] of them, with zeros for the padding."""
        if any(map(any, self.padding)):
            padded, inside, kept = self._canvas(values)
            padded[inside] = values[kept]
            values = padded
        values = np.ascontiguousarray(values)
        *shape, height, width, channels, count = values.shape
        *steps, down, across, _, _ = values.strides
        places = (np.subtract((height, width), self.size) // self.strides + 1).tolist()
        steps += [down * self.strides[0], across * self.strides[1], *values.strides[-4:]]
        return as_strided(values, (*shape, *places, *self.size, channels, count), steps)

    def convolved(self, values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """With a kernel [filters, height, width, C]."""
        windows, (filters, height, width, channels) = self.windows(values), kernel.shape
        *places, count = *windows.shape[:-4], values.shape[-1]
        if count < _FEW_COLUMNS:
            rows = np.moveaxis(windows, -1, -4).reshape(-1, kernel[0].size)
            product = (rows @ kernel.reshape(filters, -1).T).reshape(*places, count, filters)
            return np.ascontiguousarray(product.swapaxes(-1, -2))
        parts = 1 if width * channels < _FEW_TERMS else height
        windows = windows.reshape(*places, parts, -1, count)
        kernel = kernel.reshape(filters, parts, -1)
        total = kernel[:, 0] @ windows[..., 0, :, :]
        for part in range(1, parts):
            total += kernel[:, part] @ windows[..., part, :, :]
        return total

    def scattered(self, row_of: Callable[[int], np.ndarray]) -> np.ndarray:
        """The transpose of `windows`, given each row of them as [H, W, width, C, N]."""
        (down, across), row = self.strides, row_of(0)
        height, width = row.shape[:2]
        total, inside, kept = self._canvas(row[:, :, 0])
        for i in range(self.size[0]):
            row = row_of(i) if i else row
            for j in range(self.size[1]):
                total[i::down, j::across][:height, :width] += row[:, :, j]
        result = np.zeros((*self.sides, *total.shape[2:]), np.float32)
        result[kept] = total[inside]
        return result

    def _canvas(self, like: np.ndarray) -> tuple[np.ndarray, tuple, tuple]:
        """Zeros for the padded picture, and the part of them and of the picture that overlap."""
        sides, inside, kept = [], [], []
        for side, (before, after) in zip(self.sides, self.padding, strict=True):
            sides.append(before + side + after)
            first, last = min(max(-before, 0), side), max(min(side + after, side), 0)
            kept.append(slice(first, last))
            inside.append(slice(max(first + before, 0), max(last + before, 0)))
        rest = (slice(None),) * 2
        canvas = np.zeros((*like.shape[:-4], *sides, *like.shape[-2:]), np.float32)
        return canvas, (..., *inside, *rest), (..., *kept, *rest)
