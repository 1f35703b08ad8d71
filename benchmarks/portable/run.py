"""Check and time a bundle's programs, and go on with its runs. It needs JAX and NumPy alone.

python -m benchmarks.portable.run --bundle=runs/bundle --output=runs/measured
"""

import argparse
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np

from benchmarks.portable import bundle

# Signed steps turn a difference in rounding into another adversarial image, so this is loose.
_TOLERANCE = 0.05


class Loaded:
    """A program on JAX's first device, with the variables that it updates."""

    def __init__(self, folder: Path, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.facts, backend = (
            bundle.read_json(folder / f"{name}.json"),
            jax.extend.backend.get_backend(),
        )
        text = bundle.read_program(folder, name)
        self._program = backend.compile_and_load(text, backend.local_devices()[:1])
        count = sum(key.startswith("input_") for key in arrays)
        self.inputs = [
            jax.device_put(bundle.unpacked(arrays[f"input_{n}"], n)) for n in range(count)
        ]

    def __call__(self, *arguments: Any) -> list[Any]:
        self.inputs[: len(arguments)] = map(jax.device_put, arguments)
        outputs = self._program.execute(self.inputs)
        for output, place in self.facts["updates"]:
            self.inputs[place] = outputs[output]
        return outputs


def difference(program: Loaded, arrays: dict[str, np.ndarray]) -> float:
    """From TensorFlow's outputs, as a share of their size. For variables it is of their change."""
    updated = dict(program.facts["updates"])
    before = {output: bundle.sampled(program.inputs[place]) for output, place in updated.items()}
    results, changes = list[np.ndarray](), list[np.ndarray]()
    for place, output in enumerate(program()):
        pair = np.stack([bundle.sampled(output), arrays[f"output_{place}"]]) - before.get(place, 0)
        (changes if place in updated else results).append(pair)
    pairs = [np.hstack(group) for group in (results, changes) if group]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def milliseconds(call: Callable[[], Any], seconds: float) -> float:
    """The median, after two calls that warm up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[2:]) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times[2:]), 2)


def measured(folder: Path, name: str, seconds: float) -> dict[str, Any]:
    arrays = dict(np.load(folder / f"{name}.npz"))
    program = Loaded(folder, name, arrays)
    facts = program.facts
    found = {"batch_size": facts["batch_size"], "stalls": facts["stalls"]}
    if "output_0" in arrays:
        found["difference"] = difference(program, arrays)
        found["agrees"] = found["difference"] <= _TOLERANCE
    if seconds and not name.endswith("float32"):
        found["milliseconds"] = milliseconds(lambda: jax.block_until_ready(program()), seconds)
        if facts.get("defense") in ("linf", "all") and importlib.util.find_spec("torch"):
            from benchmarks.portable.torch_step import tuned_step

            step = tuned_step(facts, arrays["input_0"], arrays["input_1"])
            found["pytorch_milliseconds"] = milliseconds(step, seconds)
    return found


def train(folder: Path, name: str, output: Path, deadline: float) -> str:
    """Goes on with a run until it ends or the time is up, and saves where it got to."""
    path = output / f"{name}.npz"
    arrays = dict(np.load(path if path.exists() else folder / path.name))
    progress = json.loads(str(arrays.pop("progress")))
    program, data = Loaded(folder, name, arrays), dict(np.load(folder / "examples.npz"))
    size, total = program.facts["batch_size"], program.facts["total_steps"]
    per_epoch = len(data["labels"]) // size
    while progress["step"] < total and time.monotonic() < deadline:
        epoch, began = progress["step"] // per_epoch, time.monotonic()
        order = np.random.RandomState([program.facts["seed"], epoch]).permutation(
            len(data["labels"])
        )
        figures = [
            program(data["images"][rows], data["labels"][rows], np.int32(step))[:2]
            for step, rows in enumerate(
                order[: per_epoch * size].reshape(-1, size), progress["step"]
            )
        ]
        loss, accuracy = np.mean(jax.device_get(figures), axis=0).tolist()
        if not np.isfinite(loss):
            raise SystemExit(f"The loss of {name} is not finite in epoch {epoch + 1}.")
        progress["step"] += per_epoch
        progress["seconds"] += time.monotonic() - began
        row = {"epoch": epoch + 1, "loss": loss, "accuracy": accuracy, "time": time.time()}
        progress["history"].append(row | {key: progress[key] for key in ("step", "seconds")})
        state = {f"input_{place}": np.asarray(value) for place, value in enumerate(program.inputs)}
        bundle.write_arrays(path, state | {"progress": json.dumps(progress)})
    return f"{name}: step {progress['step']:,} of {total:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="the same folder resumes")
    parser.add_argument(
        "--seconds", type=float, default=2, help="to time each program; 0 only checks"
    )
    parser.add_argument(
        "--minutes", type=float, default=8, help="after which it starts no more work"
    )
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    deadline, path = time.monotonic() + 60 * args.minutes, args.output / "figures.json"
    device = jax.devices()[0].device_kind
    record = bundle.read_json(path) if path.exists() else {"device": device, "programs": {}}
    if record["device"] != device:
        raise SystemExit(f"{path} holds the figures of another device: give another --output.")
    names = [file.name.removesuffix(".mlir.gz") for file in sorted(args.bundle.glob("*.mlir.gz"))]
    for name in sorted(names, key=lambda name: name.startswith("run_")):
        if time.monotonic() > deadline:
            raise SystemExit("The time is up: the same command goes on.")
        if name.startswith("run_"):
            print(train(args.bundle, name, args.output, deadline), flush=True)
        elif name not in record["programs"]:
            record["programs"][name] = measured(args.bundle, name, args.seconds)
            bundle.write_json(path, record)
            print(name, record["programs"][name], flush=True)
    if wrong := [
        name for name, found in record["programs"].items() if not found.get("agrees", True)
    ]:
        raise SystemExit(f"These do not give TensorFlow's outputs: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
