"""Write MNIST without the 5,000 digits of `mnist_5k`, on which `crobust demo` reports.

python -m benchmarks.mnist_without_demo --mnist=mnist.npz --output=mnist_without_demo.npz
"""

import argparse

import numpy as np

from tf_crobust.config import DataConfig
from tf_crobust.data import open_source


def main() -> None:
    """Keeps the order, so the last 2,000 training images that are left serve for validation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--output", required=True)
    args = parser.parse_args()
    demo, arrays = open_source(DataConfig("mnist_5k")), dict(np.load(args.mnist))
    parts = [demo.read(split, 0, demo.size(split))[0] for split in ("train", "test")]
    seen = {image.tobytes() for image in np.concatenate(parts)}
    kept = np.array([image.tobytes() not in seen for image in arrays["x_train"]])
    with open(args.output, "xb") as file:
        np.savez(file, **arrays | {name: arrays[name][kept] for name in ("x_train", "y_train")})
    print(f"Kept {kept.sum():,} of {len(kept):,} training images.")


if __name__ == "__main__":
    main()
