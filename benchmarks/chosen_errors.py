"""Attacks aimed at one class: beside a linear model's exact answer, and beside Adam on CIFAR-10."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import optimize
from sklearn.linear_model import LogisticRegression

import tf_crobust as cr
from benchmarks import torch_copies
from benchmarks.record import RESULTS, Record

STEPS = 150


def beside(standing: np.ndarray, model: Any, *data: Any, epsilon: float, target: int) -> dict:
    threat, errors = cr.ThreatModel(epsilon, 0, 0), f"*:{target}"
    found = cr.evaluate(model, *data, threat, threats=["linf"], errors=errors, input_range=1)
    ours = found.verdicts["robust_linf"]
    counts = len(ours), ours.sum(), standing.sum(), (ours & ~standing).sum()
    return dict(zip(("images", "standard", "reference", "missed"), map(int, counts), strict=True))


def linear(count: int, epsilon: float, target: int) -> dict:
    """How far the target can be put ahead of all the other classes is a linear program."""
    source = cr.data.open_source(cr.DataConfig("mnist_5k"))
    (train, truth), (images, labels) = source.read("train", 0, 2000), source.read("test", 0, count)
    fitted = LogisticRegression(C=0.1).fit(train.reshape(len(train), -1) / 255, truth)
    weights, bias = fitted.coef_.astype(np.float32), fitted.intercept_.astype(np.float32)
    others, lead = np.arange(10) != target, np.r_[np.zeros(weights.shape[1]), -1]
    rows, room = np.c_[weights[others] - weights[target], np.ones(9)], bias[target] - bias[others]
    standing = []
    for image in images[labels != target].reshape(-1, weights.shape[1]) / 255:
        box = [*np.clip([image - epsilon, image + epsilon], 0, 1).T, (None, None)]
        standing.append(optimize.linprog(lead, rows, room, bounds=box).fun > 0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(*weights.shape[::-1]))
    module.load_state_dict({"1.weight": torch.tensor(weights), "1.bias": torch.tensor(bias)})
    return beside(np.array(standing), module, images, labels, epsilon=epsilon, target=target)


def network(
    path: Path, images: np.ndarray, labels: np.ndarray, epsilon: float, target: int
) -> dict:
    """Adam on the target's cross-entropy, and then on its margin. It shares no code with ours."""
    module = torch_copies.of_onnx(str(path))
    clean = torch.from_numpy(images[labels != target] / np.float32(255)).permute(0, 3, 1, 2)
    noise, standing = torch.zeros_like(clean, requires_grad=True), np.ones(len(clean), bool)
    for is_margin, rate in ((False, 0.3), (True, 0.05)):
        adam = torch.optim.Adam([noise], rate * epsilon, eps=1e-12)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, STEPS)
        for _ in range(STEPS):
            logits = module(clean[standing] + noise[standing])
            others = logits[:, torch.arange(10) != target]
            adam.zero_grad()
            rival = others.amax(1) if is_margin else others.logsumexp(1)
            (rival - logits[:, target]).sum().backward()
            standing = np.isin(
                np.arange(len(clean)),
                np.flatnonzero(standing)[(logits.argmax(1) != target).numpy()],
            )
            adam.step()
            schedule.step()
            noise.data = (clean + noise.data.clamp(-epsilon, epsilon)).clamp(0, 1) - clean
    return beside(standing, module, images, labels, epsilon=epsilon, target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, required=True, help="the folder of ONNX files")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10 as an .npz")
    parser.add_argument("--count", type=int, default=200, help="test images")
    parser.add_argument("--output", default=RESULTS / "chosen_errors.json")
    args = parser.parse_args()
    data, record = np.load(args.cifar10), Record(args.output)
    examples = data["x_test"][: args.count], data["y_test"][: args.count].ravel()
    for epsilon, target in ((0.1, 3), (0.15, 7)):
        measure = functools.partial(linear, args.count, epsilon, target)
        record.measure(f"linear at {epsilon}, *:{target}", measure)
    for name, target in (("resnet_2b", 3), ("cnn_a_adv", 0)):
        path = args.published / f"cifar10_{name}.onnx"
        measure = functools.partial(network, path, *examples, 8 / 255, target)
        record.measure(f"{name} at 8/255, *:{target}", measure)


if __name__ == "__main__":
    main()
