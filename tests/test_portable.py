"""Our programs, exported from TensorFlow, give its outputs under JAX."""

import gzip
import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import tf_crobust as cr
from tests import support

pytest.importorskip("jax")
_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from benchmarks.portable.{} import main; main()"
)


def test_a_bundle_is_checked_timed_and_trained_and_comes_back_as_a_run(tmp_path, monkeypatch):
    bundle, output = f"--bundle={tmp_path / 'bundle'}", f"--output={tmp_path / 'output'}"

    def run(program, *flags):
        monkeypatch.setattr(sys, "argv", [program, bundle, *flags])
        runpy.run_module(f"benchmarks.portable.{program}", run_name="__main__")

    paper = ["--mnist=mnist_5k", "--defense=natural", "--precision=float32", "--epochs=2"]
    paper += ["--train_examples=16", "--batch_size=8"]
    run("export", "--networks=small_cnn", "--defenses=all", "--batch_size=3", "--pgd_steps=1")
    run("paper_run", *paper)
    for program, *flags in (
        ("run", f"--output={tmp_path / 'figures.json'}", "--seconds=1e-9"),
        ("train", output),
    ):
        command = [sys.executable, "-c", _WITHOUT_TENSORFLOW.format(program), bundle, *flags]
        subprocess.run(command, cwd=support.ROOT, check=True)
    figures = json.loads((tmp_path / "figures.json").read_bytes())["programs"]
    for path in (tmp_path / "bundle").glob("*.mlir.gz"):
        # A CPU takes XLA's own ops too, and a GPU does not.
        assert not re.search(rb"%\w+ = \"?mhlo\.", gzip.decompress(path.read_bytes()))
    assert all(figures[name]["agrees"] for name in ("attack", "step_small_cnn_all_float32"))
    assert figures["step_small_cnn_all_bfloat16"]["pytorch_milliseconds"] > 0
    for found in figures.values():
        assert not any(found["stalls"].values())
    run("paper_run", *paper, output, f"--run_dir={tmp_path / 'run'}")
    places = json.loads((tmp_path / "bundle/run_natural_beta6_seed0.json").read_bytes())["weights"]
    before, after = (
        np.load(tmp_path / side / "run_natural_beta6_seed0.npz") for side in ("bundle", "output")
    )
    support.assert_same_arrays(
        support.weights_of(tmp_path / "run"), [after[f"input_{n}"] for n in places]
    )
    assert not any(np.array_equal(before[f"input_{n}"], after[f"input_{n}"]) for n in places)
    found = cr.evaluate_dataset(tmp_path / "run", config=cr.AttackConfig(["none"]), num_examples=2)
    assert found.training["steps"] == 4
