"""`standard` beside AutoAttack on the TRADES authors' MNIST model, as Keras, PyTorch and ONNX."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tf_crobust as cr
from benchmarks.published_model import THREAT, load_published, published_parser
from benchmarks.record import Record
from benchmarks.torch_small_cnn import SmallCNN


def as_module(weights: str) -> Any:
    # Channels-last with frozen weights is PyTorch's fastest float32 form on a CPU.
    model = SmallCNN().load_keras_weights(weights).eval().requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


def as_onnx(weights: str, path: Path) -> Path:
    module, sample = SmallCNN().load_keras_weights(weights).eval(), (torch.zeros(2, 1, 28, 28),)
    names = {"input_names": ["images"], "dynamic_axes": {"images": {0: "N"}}}
    torch.onnx.export(module, sample, path, dynamo=False, **names)
    return path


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
    args = published_parser(__doc__, "against_autoattack.json").parse_args()
    data = np.load(args.mnist)
    inputs = THREAT, data["x_test"][:500], data["y_test"][:500]
    record, module = Record(args.output), as_module(args.weights)
    with tempfile.TemporaryDirectory() as scratch:
        models = {
            "standard": load_published(args.weights),
            "pytorch": module,
            "onnx": as_onnx(args.weights, Path(scratch, "model.onnx")),
        }
        ours = {
            name: record.measure(name, functools.partial(standard, model, *inputs))
            for name, model in models.items()
        }
    theirs = record.measure("autoattack", lambda: autoattack(module, *inputs))
    for name, found in ours.items():
        print(compared(name, found, theirs))


if __name__ == "__main__":
    main()
