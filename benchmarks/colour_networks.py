"""`standard` beside AutoAttack under l-infinity noise, on CIFAR-10 networks."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tf_crobust as cr
from benchmarks import torch_copies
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


def autoattack(
    module: Any, threat: cr.ThreatModel, images: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    from pyautoattack import AutoAttack

    pixels = images.reshape(*images.shape[:3], -1) / np.float32(255)
    clean = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
    # AutoAttack needs contiguous gradients, which a module with channels last does not give.
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Unflatten(1, clean.shape[1:]), module)
    truth = torch.from_numpy(labels).long()
    start = time.perf_counter()
    attack = AutoAttack(module, norm=threat.norm.capitalize(), eps=threat.epsilon, seed=0)
    adversarial = attack.run_standard_evaluation(clean, truth, batch_size=125)[0]
    seconds = time.perf_counter() - start
    robust = (module(adversarial).argmax(1) == truth).numpy()
    return summary(robust, seconds)


def standard(
    model: Any, threat: cr.ThreatModel, images: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    evaluate, start = cr.evaluate, time.perf_counter()  # Its first use imports TensorFlow.
    results = evaluate(model, images, labels, threat, threats=[threat.norm])
    seconds = time.perf_counter() - start
    return {
        **summary(results.verdicts[f"robust_{threat.norm}"], seconds),
        "wrong_when_clean": " ".join(map(str, np.flatnonzero(~results.verdicts["clean"]))),
        "passes": results.passes,
        "attack_version": results.attack_version,
        "search_precision": results.search_precision,
        "witnesses_hold": bool(cr.verify(results, model, images, labels)),
    }


def summary(robust: np.ndarray, seconds: float) -> dict[str, Any]:
    broken = " ".join(map(str, np.flatnonzero(~robust)))
    return {"accuracy": float(robust.mean()), "seconds": round(seconds, 1), "broken": broken}


def compared(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    missed = set(theirs["broken"].split()) - set(ours["broken"].split())
    ratio = theirs["seconds"] / ours["seconds"]
    return f"{name}: {ratio:.1f} times as fast, and misses {missed or 'no break'}"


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
