"""`standard` beside AutoAttack under l-infinity noise, on CIFAR-10 networks."""

import argparse
import functools
from pathlib import Path

import numpy as np

import tf_crobust as cr
from benchmarks import torch_copies
from benchmarks.against_autoattack import autoattack, compared, standard
from benchmarks.record import RESULTS, Record


def networks(published: Path) -> dict[str, tuple[Path, float]]:
    """Each one's file, and the ε that it was trained for."""
    found = {
        name: (published / f"cifar10_{name}.onnx", 2 / 255) for name in ("resnet_2b", "cnn_a_adv")
    }
    return found | {"cifar10_all": (Path(__file__).parent / "models/cifar10_all.keras", 0.031)}


def colour_parser(description: str, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--published", type=Path, required=True, help="the folder of ONNX files")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10 as an .npz")
    parser.add_argument("--counts", type=int, nargs=3, default=[1000] * 3, help="for each network")
    parser.add_argument("--output", default=RESULTS / output)
    return parser


def main() -> None:
    args = colour_parser(__doc__, "colour_networks.json").parse_args()
    data, record = np.load(args.cifar10), Record(args.output)
    for (name, (path, epsilon)), count in zip(
        networks(args.published).items(), args.counts, strict=True
    ):
        copy = torch_copies.of_onnx if path.suffix == ".onnx" else torch_copies.of_keras
        module = copy(str(path))
        inputs = cr.ThreatModel(epsilon), data["x_test"][:count], data["y_test"][:count].ravel()
        ours = {
            form: record.measure(f"{name}: {form}", functools.partial(standard, model, *inputs))
            for form, model in (("pytorch", module), ("file", str(path)))
        }
        theirs = record.measure(
            f"{name}: autoattack", functools.partial(autoattack, module, *inputs)
        )
        for form, found in ours.items():
            print(compared(f"{name} as {form}", found, theirs))


if __name__ == "__main__":
    main()
