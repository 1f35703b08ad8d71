"""Workers that share a host, and workers that stop."""

import json
import os
import subprocess

import pytest

from tests import support
from tests.processes import Verb, free_port
from tf_crobust.runtime import cluster


def tf_config(addresses, place):
    jobs = {"chief": addresses[:1], "worker": addresses[1:]}
    task = {"type": "worker" if place else "chief", "index": max(0, place - 1)}
    return json.dumps({"cluster": jobs, "task": task})


@pytest.mark.parametrize(
    ("allowed", "taken"),
    [
        (None, ["0", "0", "1", "1", "2", None]),
        ("3,1", ["3", "3", "1", "1", "3", "3,1"]),
        ("-1", ["-1"] * 6),
    ],
)
def test_workers_on_one_host_get_a_gpu_each_and_a_lone_one_keeps_all(allowed, taken, monkeypatch):
    listed = b"".join(b"GPU %d: NVIDIA T4\n" % number for number in range(4))
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, listed)
    )
    addresses = ["a:1", "b:1", "a:2", "b:2", "a:3", "c:1"]
    for place, own in enumerate(taken):
        settings = {"CUDA_VISIBLE_DEVICES": allowed} if allowed else {}
        monkeypatch.setattr(os, "environ", {"TF_CONFIG": tf_config(addresses, place), **settings})
        cluster.take_own_gpu()
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == own


def started(verb, flags_of):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    return [Verb(verb, *flags_of(n), env={"TF_CONFIG": tf_config(addresses, n)}) for n in range(2)]


@pytest.mark.slow
def test_training_ends_with_a_sentence_when_the_chief_is_killed(digits_npz, tmp_path):
    flags = [f"--dataset={digits_npz}", f"--output_dir={tmp_path}", *support.THREAT_FLAGS]
    flags += ["--network=tests.tiny_networks:smooth", "--defense=natural", "--epochs=9000"]
    flags += ["--batch_size=40", "--validation_examples=0", "--precision=float32"]
    chief, worker = started("train", lambda place: flags)
    chief.wait_until((tmp_path / "history.csv").exists)
    chief.kill()
    code, output = worker.finish()
    assert (code, "Error: Another worker has stopped" in output) == (1, True)


@pytest.mark.slow
def test_an_evaluation_ends_with_a_sentence_when_a_worker_gives_up(finished_run, tmp_path):
    models, flags = [finished_run, "missing"], ["--attacks=none", f"--output_dir={tmp_path}"]
    chief, worker = started("evaluate", lambda place: [f"--model={models[place]}", *flags])
    assert "no model at missing" in worker.finish()[1]
    code, output = chief.finish()
    assert (code, "Error: Another worker has stopped" in output) == (1, True)
