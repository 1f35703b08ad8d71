"""Whole commands: small jobs, an ONNX file for one image at a time, and two workers."""

import functools
import itertools
import tempfile
from pathlib import Path

import torch

from benchmarks import commands
from benchmarks.published_model import published_parser
from benchmarks.record import Record
from benchmarks.torch_small_cnn import SmallCNN

_COUNTS, _SEEDS = (20, 50, 500), (0, 1, 2)
_PROVED = ["--model=mnist_certified_small_noise", "--certify", "--cells=1000", "--num_examples=600"]


def main() -> None:
    parser = published_parser(__doc__, "verdict_time.json")
    commands.add_baseline(parser)
    args = parser.parse_args()
    record, data = Record(args.output), f"--dataset={Path(args.mnist).resolve()}"

    def measure(name: str, flags: list[str], workers: int = 0) -> None:
        for label, checkout in commands.checkouts(args).items():
            command = functools.partial(commands.evaluate, checkout, [data, *flags], workers)
            record.measure(f"{label}: {name}", command)

    for count, seed in itertools.product(_COUNTS, _SEEDS):
        flags = ["--model=mnist_composition", f"--num_examples={count}", f"--seed={seed}"]
        measure(f"{count} images, seed {seed}", flags)
    module = SmallCNN().load_keras_weights(args.weights).eval()
    with tempfile.TemporaryDirectory() as folder:
        for name, rows, shapes in (("free", 2, [{0: "batch"}]), ("fixed", 1, None)):
            path = Path(folder, f"{name}.onnx")
            torch.onnx.export(module, (torch.zeros(rows, 1, 28, 28),), path, dynamic_shapes=shapes)
            measure(
                f"ONNX, {name} batch", [f"--model={path}", "--epsilon=0.3", "--num_examples=20"]
            )
    for workers in (1, 2):
        measure(f"{workers} worker(s)", _PROVED, workers)


if __name__ == "__main__":
    main()
