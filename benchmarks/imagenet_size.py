"""Time and peak memory of a pretrained ResNet-18 under all four threats.

The pictures are cuts of the two photographs that ship with scikit-learn, each filed under the
class that the network itself gives it. So they measure cost, and say nothing of accuracy.
"""

import argparse
import functools
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks import commands
from benchmarks.record import RESULTS, Record
from tf_crobust.data.classes import wordnet_ids
from tf_crobust.data.pictures import decode

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 8


def build() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def write_pictures(folder: Path, count: int) -> None:
    network, random, photographs = build(), np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        top, left, bottom, right = random.integers(1, 120, 4)
        path = folder / f"{number}.jpg"
        Image.fromarray(photographs[number % 2][top:-bottom, left:-right]).save(path)
        pixels = (decode(str(path), (224, 224, 3), 0, False, 256) / 255 - MEAN) / STD
        scores = network(torch.tensor(pixels[None], dtype=torch.float32).permute(0, 3, 1, 2))
        (home := folder / wordnet_ids()[int(scores.argmax())]).mkdir(exist_ok=True)
        path.rename(home / path.name)


def seconds_per_pass(bfloat16: bool) -> dict[str, float]:
    """PyTorch alone, channels last."""
    network = build().requires_grad_(False).to(memory_format=torch.channels_last)
    images = torch.rand(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last)

    def forward() -> Any:
        with torch.autocast("cpu", torch.bfloat16, bfloat16):
            return network(images)

    times = {"forward": min(timeit.repeat(forward, number=1, repeat=20)) / BATCH}
    images.requires_grad_()
    return times | {
        "gradient": min(timeit.repeat(lambda: forward().sum().backward(), number=1, repeat=20))
        / BATCH
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="*", default=(4, 40))
    commands.add_baseline(parser)
    parser.add_argument("--output", default=RESULTS / "imagenet_size.json")
    args = parser.parse_args()
    record = Record(args.output)
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), max(args.counts, default=1))
        flags = ["--model=benchmarks.imagenet_size:build", f"--dataset={folder}", "--sample=random"]
        flags += ["--resize=256", "--crop=224", "--epsilon=4/255"]
        flags += [
            f"--input_{name}={','.join(map(str, value))}"
            for name, value in (("mean", MEAN), ("std", STD))
        ]
        jobs = {str(count): [f"--num_examples={count}"] for count in args.counts}
        # Under so little noise the image stands, and meets the whole attack.
        jobs["1 that stands"] = ["--num_examples=1", "--threats=linf", "--epsilon=0.00002"]
        for name, own in jobs.items():
            for label, checkout in commands.checkouts(args).items():
                command = functools.partial(commands.evaluate, checkout, [*flags, *own])
                precision = record.measure(f"{label}: {name}", command)["search_precision"]
            record.measure(precision, functools.partial(seconds_per_pass, precision == "bfloat16"))


if __name__ == "__main__":
    main()
