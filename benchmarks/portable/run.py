"""Check and time a bundle's programs. It needs JAX and NumPy alone.

python -m benchmarks.portable.run --bundle=runs/bundle --output=runs/measured.json
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.portable import bundle, loaded
from benchmarks.portable.timing import milliseconds

# Signed steps turn a difference in rounding into another adversarial image, so this is loose.
_TOLERANCE = 0.05


def difference(program: loaded.Loaded, arrays: dict[str, np.ndarray]) -> float:
    """From TensorFlow's outputs, as a share of their size. For variables it is of their change."""
    updated = dict(program.facts["updates"])
    before = {output: bundle.sampled(program.inputs[place]) for output, place in updated.items()}
    results, changes = list[np.ndarray](), list[np.ndarray]()
    for place, output in enumerate(program()):
        pair = np.stack([bundle.sampled(output), arrays[f"output_{place}"]]) - before.get(place, 0)
        if output.dtype.kind == "f":
            (changes if place in updated else results).append(pair)
        elif not np.array_equal(*pair):  # In a norm, a random seed would drown the weights.
            return 1.0
    pairs = [np.hstack(group) for group in (results, changes) if group]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def nudged(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The float32 inputs, each moved by one rounding step, to show what rounding alone can do."""
    rng, moved = np.random.default_rng(0), {}
    for place in range(sum(key.startswith("input_") for key in arrays)):
        values = bundle.unpacked(arrays[f"input_{place}"], place)
        if values.dtype == np.float32:
            towards = rng.choice(np.array([0, 2], np.float32), values.shape) * values
            moved[f"input_{place}"] = np.nextafter(values, towards)
    return moved


def in_pytorch(function: str, *arguments: Any) -> Any:
    """Runs in a process of its own, which alone imports PyTorch."""
    return getattr(importlib.import_module("benchmarks.portable.torch_step"), function)(*arguments)


class Measurement:
    """A program and its peer. They compile beside all others, and are then timed alone."""

    def __init__(
        self, args: argparse.Namespace, name: str, device: Any, threads: ThreadPoolExecutor
    ) -> None:
        self._facts = facts = bundle.read_json(args.bundle / f"{name}.json")
        self._arrays = arrays = dict(np.load(args.bundle / f"{name}.npz"))
        self._seconds = 0 if name.endswith("float32") else args.seconds
        if args.nudge:
            arrays |= nudged(arrays)
        graphs = args.cuda_graphs and bool(self._seconds)
        self._program = threads.submit(loaded.Loaded, args.bundle, name, arrays, device, graphs)
        self.compiling: list[Future[Any]] = [self._program]
        self._peer = None
        has_peer = facts.get("defense") in ("linf", "all") and importlib.util.find_spec("torch")
        if self._seconds and has_peer and not args.without_pytorch:
            self._peer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            batch = arrays["input_0"], arrays["input_1"]
            self.compiling.append(self._peer.submit(in_pytorch, "prepare", facts, *batch))

    def figures(self) -> dict[str, Any]:
        found = {name: self._facts[name] for name in ("batch_size", "stalls")}
        try:
            program = self._program.result()
            if "output_0" in self._arrays:
                found["difference"] = difference(program, self._arrays)
                found["agrees"] = found["difference"] <= _TOLERANCE
            if self._seconds:
                found["milliseconds"] = milliseconds(
                    lambda: jax.block_until_ready(program()), self._seconds
                )
            if self._peer:
                with self._peer:
                    self.compiling[-1].result()
                    found |= self._peer.submit(in_pytorch, "timed", self._seconds).result()
        except Exception as error:  # The other programs are still worth their figures.
            found["error"] = f"{type(error).__name__}: {error}"
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="the same file resumes")
    parser.add_argument("--programs", nargs="*", default=["*"], help="patterns for their names")
    parser.add_argument("--seconds", type=float, default=2, help="to time each; 0 only checks")
    parser.add_argument("--cuda_graphs", action="store_true", help="put convolutions in them too")
    parser.add_argument("--without_pytorch", action="store_true")
    parser.add_argument("--nudge", action="store_true", help="move the inputs by their last bit")
    args = parser.parse_args()
    device, path = loaded.start(), args.output
    setup = {"device": device.device_kind, "jax": jax.__version__, "cuda_graphs": args.cuda_graphs}
    record = bundle.read_json(path) if path.exists() else {**setup, "programs": {}}
    if not setup.items() <= record.items():
        raise SystemExit(f"{path} holds the figures of another setup: give another --output.")
    done = {name for name, found in record["programs"].items() if "error" not in found}
    files = [file for pattern in args.programs for file in args.bundle.glob(f"{pattern}.mlir.gz")]
    names = {file.name.removesuffix(".mlir.gz") for file in files if not file.match("run_*")}
    began = time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        # The wide ResNet's come first, since they take longest to compile.
        waiting = {n: Measurement(args, n, device, threads) for n in sorted(names - done)[::-1]}
    print(f"XLA has compiled after {time.monotonic() - began:.0f} s.", flush=True)
    wait([future for measurement in waiting.values() for future in measurement.compiling])
    print(f"All is compiled after {time.monotonic() - began:.0f} s.", flush=True)
    for name in sorted(waiting):
        record["programs"][name] = waiting.pop(name).figures()
        bundle.write_json(path, record)
        print(name, record["programs"][name], flush=True)
    programs = record["programs"].items()
    if wrong := [n for n, found in programs if "error" in found or not found.get("agrees", True)]:
        raise SystemExit(f"These failed, or do not give TensorFlow's outputs: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
