import csv

import pytest

from tests import support
from tests.processes import Verb, free_port


@pytest.mark.slow
def test_the_chief_finishes_the_trial_of_a_worker_that_died(digits_npz, tmp_path):
    port = str(free_port())
    flags = [
        *support.train_flags(digits_npz, tmp_path, verb="tune"),
        *("--defense=linf", "--tuner=random", "--max_trials=3", "--objective=rt"),
        *("--effort=0.05", "--worker_timeout=10"),
    ]

    def start(name):
        cluster = {"ORACLE_IP": "127.0.0.1", "ORACLE_PORT": port, "TUNER_ID": name}
        env = {f"KERASTUNER_{key}": value for key, value in cluster.items()}
        return Verb("tune", *flags, env={**env, "no_proxy": "127.0.0.1"})

    chief, doomed = start("chief"), start("tuner0")
    try:
        doomed.wait_until(lambda: list(tmp_path.glob("trials/*/run/config.json")))
        doomed.kill()
        code, output = start("tuner1").finish()
        assert code == 0, output
        assert "scored" in output
        code, output = chief.finish()
    finally:
        chief.kill()
        doomed.kill()
    assert code == 0, output
    assert "tuner0 has gone silent" in output
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["scored"] * 3
    assert (tmp_path / "best" / "saved_model" / "saved_model.pb").exists()
