import json
import re

import keras
import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.processes import Verb, free_port
from tf_crobust.evaluation import measurement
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
        codes, printed = zip(*map(Verb.finish, workers), strict=True)
        assert codes == (0, 0), printed
        return printed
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
def test_two_workers_finish_the_parts_that_one_left_with_its_verdicts(tmp_path, monkeypatch):
    images, labels = support.digits("train", 1002)
    np.savez(tmp_path / "digits.npz", x=images, y=labels)
    support.digit_network().save(tmp_path / "model.keras")
    config = cr.AttackConfig(threats=["linf"], effort=0.05, certify=True)
    job = tmp_path / "model.keras", {"dataset": tmp_path / "digits.npz"}, {"epsilon": 0.04}, config
    alone, measure = cr.evaluate_dataset(*job), measurement.measure

    def first_part_alone(plan, runner, methods):
        if runner.first:
            raise KeyboardInterrupt
        return measure(plan, runner, methods)

    monkeypatch.setattr(measurement, "measure", first_part_alone)
    with pytest.raises(KeyboardInterrupt):
        cr.evaluate_dataset(*job, output_dir=tmp_path / "results")
    flags = [f"--model={job[0]}", f"--dataset={job[1]['dataset']}", "--epsilon=0.04", "--certify"]
    flags += ["--threats=linf", "--effort=0.05", f"--output_dir={tmp_path / 'results'}"]
    printed = on_two_workers("evaluate", lambda index: flags)
    assert [re.findall(r"Examples (\d+) to", text) for text in printed] == [["335"], ["669"]]
    shared = cr.Results.load(tmp_path / "results")
    np.testing.assert_equal(shared.verdicts, alone.verdicts)
    assert shared.passes == alone.passes
    assert not (tmp_path / "results/progress").exists()


@pytest.mark.parametrize("on_tpu", [False, True])
def test_a_model_with_state_or_on_the_host_stays_on_one_device(on_tpu, monkeypatch):
    noise = keras.layers.GaussianNoise(1e-4)

    def noisy(images):
        return support.digit_logits(noise(images, training=True))

    def in_numpy(images):
        return support.digit_logits(np.asarray(images))

    strategy = hardware.get_strategy("mirrored")
    monkeypatch.setattr(hardware, "wants_xla", lambda: True)
    monkeypatch.setattr(hardware, "is_tpu", lambda strategy: on_tpu)
    if on_tpu:  # Whatever ran under its strategy would be compiled.
        monkeypatch.setattr(strategy, "run", pytest.fail)
    found = support.evaluate(in_numpy if on_tpu else noisy, ["rt"], strategy=strategy)
    assert found.accuracy == support.evaluate(attacks=["rt"]).accuracy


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
