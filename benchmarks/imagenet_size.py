"""Time and peak memory of a pretrained ResNet-18 under all four threats, at two numbers of images.

The pictures are cuts of the two photographs that ship with scikit-learn, each filed under the
class that the network itself gives it. So they measure cost, and say nothing of accuracy.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.record import RESULTS, Record
from tf_crobust.data.label_table import wordnet_ids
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

    times = {"forward": min(timeit.repeat(forward, number=1)) / BATCH}
    images.requires_grad_()
    return times | {
        "gradient": min(timeit.repeat(lambda: forward().sum().backward(), number=1)) / BATCH
    }


def evaluate(flags: list[str], count: int) -> dict[str, Any]:
    """One `crobust evaluate`, in a process of its own so that the peak memory is its alone."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipelines.evaluate", *flags]
        process = subprocess.Popen([*command, f"--num_examples={count}", f"--output_dir={folder}"])
        usage = os.wait4(process.pid, 0)[2]
        found = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
        witnesses = sum(path.stat().st_size for path in Path(folder, "witnesses").iterdir())
    return {
        "seconds": found["seconds"],
        "peak_mb": usage.ru_maxrss >> 10,
        "witnesses_mb": witnesses >> 20,
        "passes": found["passes"],
        "robust_accuracy": found["robust_accuracy"],
        "search_precision": found["search_precision"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs=2, default=(8, 80))
    parser.add_argument("--output", default=RESULTS / "imagenet_size.json")
    args = parser.parse_args()
    record = Record(args.output)
    for precision in ("float32", "bfloat16"):
        record.measure(precision, functools.partial(seconds_per_pass, precision == "bfloat16"))
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), max(args.counts))
        flags = ["--model=benchmarks.imagenet_size:build", f"--dataset={folder}", "--sample=random"]
        flags += ["--resize=256", "--crop=224", "--epsilon=4/255"]
        flags += [
            f"--input_{name}={','.join(map(str, value))}"
            for name, value in (("mean", MEAN), ("std", STD))
        ]
        for count in args.counts:
            record.measure(str(count), functools.partial(evaluate, flags, count))


if __name__ == "__main__":
    main()
