"""Go on with a bundle's training runs. It needs JAX and NumPy alone.

python -m benchmarks.portable.train --bundle=runs/bundle --output=runs/trained
"""

import argparse
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.portable import bundle, loaded

_SECONDS_BETWEEN_SAVES = 30
# Threads that record CUDA graphs at once can crash XLA. The GPU still runs their steps together.
_LAUNCHING = threading.Lock()


def one_epoch(
    program: loaded.Loaded, data: dict[str, np.ndarray], progress: dict[str, Any]
) -> None:
    size, count = program.facts["batch_size"], len(data["labels"])
    epoch, began = progress["step"] // (count // size), time.monotonic()
    order = np.random.RandomState([program.facts["seed"], epoch]).permutation(count)
    batches = order[: count - count % size].reshape(-1, size)
    figures = []
    for step, rows in enumerate(batches, progress["step"]):
        batch = data["images"][rows], data["labels"][rows], np.int32(step)
        with _LAUNCHING:
            outputs = program(*batch)[:2]
        for output in outputs:
            output.copy_to_host_async()
        figures.append(outputs)
        # Waiting here, and not for a full queue under the lock, lets the other runs take turns.
        figures[max(0, len(figures) - 3)][0].block_until_ready()
    loss, accuracy = np.mean(jax.device_get(figures), axis=0).tolist()
    if not np.isfinite(loss):
        raise FloatingPointError(f"the loss is not finite in epoch {epoch + 1}")
    progress["step"] += len(batches)
    progress["seconds"] += time.monotonic() - began
    row = {"epoch": epoch + 1, "loss": loss, "accuracy": accuracy, "time": time.time()}
    progress["history"].append(row | {key: progress[key] for key in ("step", "seconds")})


class Run:
    """One of a bundle's runs, from where `output` last saw it."""

    def __init__(self, folder: Path, name: str, output: Path, device: Any) -> None:
        self._name, self._path = name, output / f"{name}.npz"
        arrays = dict(np.load(self._path if self._path.exists() else folder / self._path.name))
        self._progress = json.loads(str(arrays.pop("progress")))
        # cuDNN can fail if a kernel is first launched into a CUDA graph, so a plain step is run.
        jax.block_until_ready(loaded.Loaded(folder, name, arrays, device)())
        self._program = loaded.Loaded(folder, name, arrays, device, cuda_graphs=True)

    def train(self, data: dict[str, np.ndarray], deadline: float) -> None:
        """Goes on until the run ends or the time is up, and saves where it got to."""
        program, progress, total = self._program, self._progress, self._program.facts["total_steps"]

        def goes_on() -> bool:
            return progress["step"] < total and time.monotonic() < deadline

        while goes_on():
            next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
            while goes_on() and time.monotonic() < next_save:
                one_epoch(program, data, progress)
            state = {f"input_{n}": np.asarray(value) for n, value in enumerate(program.inputs)}
            bundle.write_arrays(self._path, state | {"progress": json.dumps(progress)})
        print(f"{self._name}: step {progress['step']:,} of {total:,}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="the same folder resumes")
    parser.add_argument("--runs", nargs="*", help="their names, in order; by default all")
    parser.add_argument("--at_once", type=int, default=4, help="runs that share the device")
    parser.add_argument("--minutes", type=float, default=np.inf, help="after which no epoch starts")
    args = parser.parse_args()
    deadline, device = time.monotonic() + 60 * args.minutes, loaded.start()
    names = args.runs or [path.stem for path in sorted(args.bundle.glob("run_*.json"))]
    data = dict(np.load(args.bundle / "examples.npz"))
    devices = {name: loaded.with_own_stream(device) for name in names}
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda n: Run(args.bundle, n, args.output, devices[n]), names))
    with ThreadPoolExecutor(args.at_once) as threads:
        ends = [threads.submit(run.train, data, deadline) for run in runs]
    errors = {name: end.exception() for name, end in zip(names, ends, strict=True)}
    if any(errors.values()):
        raise SystemExit("\n".join(f"{name}: {error}" for name, error in errors.items() if error))


if __name__ == "__main__":
    main()
