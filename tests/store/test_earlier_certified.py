"""What 0.2.0 and 0.4.0 stored of the certified models and runs that later releases replaced.

The archive of 0.2.0 holds its results on two of `mnist_5k`'s digits for each shipped certified
model, and the record of a certified run on digits that stopped before its first checkpoint.
That of 0.4.0 holds its proofs of one digit, with merged shifts and narrowed windows.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tf_crobust as cr
from tf_crobust.proofs import codes
from tf_crobust.store import legacy
from tf_crobust.store.jobs import JobFolder
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import RUN


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("released-0.2.0-certified.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["mnist_certified", "mnist_certified_small_noise"])
def test_results_verify_against_the_model_that_then_had_the_name(name):
    checked = cr.verify(name)
    assert (checked.problems, checked.proofs > 0) == ([], True)
    assert "worst rounding of float32" in checked.unchecked[0]
    with pytest.raises(cr.UserError, match="not the model that was evaluated"):
        cr.verify(name, cr.models.load(name))


def test_proofs_on_intervals_verify_and_altered_ones_do_not():
    shutil.unpack_archive(Path(__file__).with_name("released-0.4.0-certified.tar.xz"))
    checked, found = cr.verify("windows"), cr.Results.load("windows")
    assert (checked.problems, checked.proofs) == ([], 3)
    (attempt,) = attempts = found.proofs.attempts["composition"]
    assert {codes.WHOLE_SHIFTS, codes.NARROWS_WINDOWS, codes.INTERVAL_LEAF} <= {*attempt.tree}
    attempts[0] = attempt._replace(tree=np.uint8([codes.WHOLE_SHIFTS, codes.INTERVAL_LEAF]))
    found.save("altered")
    assert "does not hold" in cr.verify("altered").problems[0]


def test_a_run_that_has_begun_keeps_its_network():
    config = cr.TrainConfig(cr.DataConfig("mnist_5k"), cr.ThreatModel(0.1), "certified")
    plan = make_plan(config, earlier=legacy.earlier_settings("run"))
    assert JobFolder(RUN, "run", plan.record()).stored["settings"]["network"] == "interval_cnn"
