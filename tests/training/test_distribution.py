import json

import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.processes import Verb, free_port
from tf_crobust.runtime import hardware


def on_two_workers(verb, flags_of):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    workers = [
        Verb(
            verb,
            *flags_of(index),
            "--strategy=multi_worker",
            env={
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )
            },
        )
        for index in range(2)
    ]
    try:
        for code, output in map(Verb.finish, workers):
            assert code == 0, output
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_two_workers_train_as_two_devices_do_and_only_the_chief_writes(digits_npz, tmp_path):
    on_two_workers("train", lambda index: support.train_flags(digits_npz, tmp_path / str(index), 1))
    assert not (tmp_path / "1").exists()
    config = support.train_config(digits_npz, epochs=1)
    mirrored = cr.train(config, tmp_path / "mirrored", hardware.get_strategy("mirrored"))
    support.assert_same_arrays(support.weights_of(tmp_path / "0"), mirrored.get_weights(), 1e-3)


@pytest.mark.slow
def test_two_workers_and_two_devices_evaluate_as_one_does(finished_run, tmp_path):
    flags = [f"--model={finished_run}", "--attacks=pgd_comp_rt"]
    on_two_workers("evaluate", lambda index: [*flags, f"--output_dir={tmp_path / str(index)}"])
    assert not (tmp_path / "1").exists()
    config = cr.AttackConfig(["pgd_comp_rt"])
    alone = cr.evaluate_dataset(finished_run, config=config)
    mirrored = cr.evaluate_dataset(
        finished_run, config=config, strategy=hardware.get_strategy("mirrored")
    )
    np.testing.assert_equal(cr.Results.load(tmp_path / "0").verdicts, alone.verdicts)
    np.testing.assert_equal(mirrored.verdicts, alone.verdicts)


@pytest.mark.slow
def test_replicas_train_in_float16_with_the_gpus_compiled_step(digits_npz, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "wants_xla", lambda: True)
    config = support.train_config(digits_npz, precision="float16", epochs=4)
    images, labels = support.digits()
    network = cr.train(config, tmp_path, hardware.get_strategy("mirrored"))
    assert (np.argmax(network(images / 255), axis=1) == labels).mean() > 0.6


def test_strategies_that_cannot_run_are_refused(digits_npz, tmp_path):
    for name, message in [("multi_worker", "TF_CONFIG"), ("tpu", "no TPU.*tpu extra")]:
        with pytest.raises(cr.UserError, match=message):
            hardware.get_strategy(name)
    with pytest.raises(cr.UserError, match="multiple of the 2 replicas"):
        cr.train(
            support.train_config(digits_npz, batch_size=7),
            tmp_path,
            hardware.get_strategy("mirrored"),
        )
