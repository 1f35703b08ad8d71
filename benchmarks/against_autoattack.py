"""The l-infinity verdict of `standard` beside AutoAttack's, on the TRADES authors' MNIST model."""

import time
from typing import Any

import numpy as np

import tf_crobust as cr
from benchmarks.published_model import THREAT, load_published, published_parser
from benchmarks.record import Record


def autoattack(weights: str, images: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    import torch
    from pyautoattack import AutoAttack

    from benchmarks.torch_small_cnn import SmallCNN

    # Channels-last with frozen weights is PyTorch's fastest float32 form on a CPU.
    model = SmallCNN().load_keras_weights(weights).eval().requires_grad_(False)
    model = model.to(memory_format=torch.channels_last)
    clean = torch.from_numpy(images[:, None] / np.float32(255))
    truth = torch.from_numpy(labels).long()
    start = time.perf_counter()
    attack = AutoAttack(model, eps=THREAT.epsilon, seed=0)
    adversarial = attack.run_standard_evaluation(clean, truth, batch_size=125)[0]
    seconds = time.perf_counter() - start
    robust = (model(adversarial).argmax(1) == truth).numpy()
    return summary(robust, seconds)


def standard(weights: str, images: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    model = load_published(weights)
    start = time.perf_counter()
    results = cr.evaluate(model, images, labels, THREAT, threats=["linf"])
    seconds = time.perf_counter() - start
    return {"passes": results.passes, **summary(results.verdicts["robust_linf"], seconds)}


def summary(robust: np.ndarray, seconds: float) -> dict[str, Any]:
    broken = " ".join(map(str, np.flatnonzero(~robust)))
    return {"accuracy": float(robust.mean()), "seconds": round(seconds, 1), "broken": broken}


def main() -> None:
    args = published_parser(__doc__, "against_autoattack.json").parse_args()
    data = np.load(args.mnist)
    inputs = args.weights, data["x_test"][:500], data["y_test"][:500]
    record = Record(args.output)
    theirs = record.measure("autoattack", lambda: autoattack(*inputs))
    ours = record.measure("standard", lambda: standard(*inputs))
    print(f"{theirs['seconds'] / ours['seconds']:.1f} times as fast as AutoAttack")


if __name__ == "__main__":
    main()
