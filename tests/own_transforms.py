"""Transforms as users write them, for `--transforms=tests.own_transforms:Haze`."""

import tensorflow as tf

import tf_crobust as cr


class Haze(cr.Transform):
    limits = {"haze": (0.0, 0.4)}

    def apply(self, images, parameters):
        return images + parameters[:, :, None, None] * (1 - images)


class BoundedHaze(Haze):
    def reference(self, image, parameters):
        return 1 - (1 - parameters[0]) * (1 - image)

    def ranges(self, low, high, least, greatest):
        return self.apply(low, least), self.apply(high, greatest)


class Occlusion(cr.Transform):
    """It has no gradient, and XLA cannot compile it."""

    limits = {"covered": (0.0, 0.4)}

    def apply(self, images, parameters):
        def covered(images, shares):
            images = images.copy()
            for image, share in zip(images, shares[:, 0], strict=True):
                image[: int(share * len(image))] = 0
            return images

        return tf.numpy_function(covered, [images, parameters], tf.float32)
