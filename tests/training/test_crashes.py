import os
import random
import resource
import signal
import time

import pytest

import tf_crobust as cr
from tests import support
from tests.processes import Verb

KILLS = int(os.environ.get("CROBUST_KILLS", "2"))
EPOCHS = 6 + 4 * KILLS


def history(folder):
    return [line.rsplit(",", 1)[0] for line in (folder / "history.csv").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(digits_npz, tmp_path):
    folder, moments = tmp_path / "broken", random.Random(0)
    flags = [*support.train_flags(digits_npz, folder, EPOCHS), "--checkpoint_seconds=0"]

    def saved():
        return max(folder.glob("checkpoints/step-*"), default=None)

    def stop_soon(number):
        before, process = saved(), Verb("train", *flags)
        process.wait_until(lambda: saved() != before)
        time.sleep(moments.uniform(0, 0.1))
        process.signal(number)
        return process.finish()

    for _ in range(KILLS):
        assert stop_soon(signal.SIGKILL)[0] == -signal.SIGKILL
    code, output = stop_soon(signal.SIGTERM)
    step = int(saved().stem.removeprefix("step-"))
    assert code == 130
    assert "Resuming from step" in output
    assert f"Saved step {step}." in output
    config = support.train_config(digits_npz, epochs=EPOCHS)
    resumed, unbroken = cr.train(config, folder), cr.train(config, tmp_path / "whole")
    support.assert_same_arrays(resumed.get_weights(), unbroken.get_weights())
    assert history(folder) == history(tmp_path / "whole")
    assert not list(folder.rglob("*.draft"))


def test_a_disk_that_takes_no_more_gets_a_message_and_the_run_goes_on_later(digits_npz, tmp_path):
    config = support.train_config(digits_npz, defense="natural")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(cr.UserError, match="Cannot write .*step-"):
            cr.train(config, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("checkpoints/*"))
    cr.train(config, tmp_path)
    assert len(history(tmp_path)) == 3
