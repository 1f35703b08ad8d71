import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.processes import Verb, free_port
from tf_crobust.evaluation import measurement
from tf_crobust.runtime import hardware
from tf_crobust.store.jobs import JobKind, refuse_differing_workers


def on_two_workers(verb, flags_of, code=0):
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
        assert codes == (code, code), printed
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
def test_workers_with_other_models_stop_before_any_work(digits_npz, tmp_path):
    for index in range(2):
        (network := support.digit_network()).layers[-1].bias.assign_add(np.full(10, index, "f"))
        network.save(tmp_path / f"{index}.keras")
    flags = [f"--dataset={digits_npz}", "--epsilon=0.1", f"--output_dir={tmp_path / 'results'}"]
    printed = on_two_workers("evaluate", lambda n: [*flags, f"--model={tmp_path}/{n}.keras"], 1)
    assert all("The workers differ in their model" in text for text in printed)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [({"settings": {"threat": {"epsilon": 0.2}}}, "epsilon"), ({"data": {"size": 2}}, "size")],
)
def test_workers_name_the_setting_in_which_they_differ(change, named, monkeypatch):
    ours = {"settings": {"threat": {"epsilon": 0.1}}, "data": {"size": 1}}
    kind, meeting, values = JobKind("", ("settings", "data"), ()), threading.Barrier(2), [0, 0]

    def span(worker, value):
        values[worker] = value
        meeting.wait(10)
        ends = min(values), max(values)
        meeting.wait(10)
        return ends

    monkeypatch.setattr(hardware, "span_over_workers", span)
    monkeypatch.setattr(hardware, "is_multi_worker", lambda worker: True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(refuse_differing_workers, (0, 1), (kind, kind), (ours, ours)))
        with pytest.raises(cr.UserError, match=f"differ in their {named}"):
            list(pool.map(refuse_differing_workers, (0, 1), (kind, kind), (ours, ours | change)))


@pytest.mark.slow
def test_two_workers_finish_the_parts_that_one_left_with_its_verdicts(tmp_path, monkeypatch):
    images, labels = support.digits("train", 1002)
    np.savez(tmp_path / "digits.npz", x=images, y=labels)
    support.digit_network().save(tmp_path / "model.keras")
    config = cr.AttackConfig(threats=["linf"], effort=0.05, certify=True)
    job = tmp_path / "model.keras", {"dataset": tmp_path / "digits.npz"}, {"epsilon": 0.04}, config
    alone, measure = cr.evaluate_dataset(*job), measurement.measure

    def first_part_alone(plan, runner, *methods):
        if runner.first:
            raise KeyboardInterrupt
        return measure(plan, runner, *methods)

    monkeypatch.setattr(measurement, "measure", first_part_alone)
    with pytest.raises(KeyboardInterrupt):
        cr.evaluate_dataset(*job, output_dir=tmp_path / "results")
    flags = [f"--model={job[0]}", f"--dataset={job[1]['dataset']}", "--epsilon=0.04", "--certify"]
    flags += ["--threats=linf", "--effort=0.05", f"--output_dir={tmp_path / 'results'}"]
    printed = on_two_workers("evaluate", lambda index: flags)
    assert [re.findall(r"Examples (\d+) to", text) for text in printed] == [["1", "669"], ["335"]]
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
