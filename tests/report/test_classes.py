"""Figures by class, and a gate that no total can talk round."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

import tf_crobust as cr
from tests import support
from tests.processes import Verb
from tf_crobust.results import paired


@pytest.fixture(scope="module")
def found():
    return support.evaluate(attacks=["standard"], threats=["linf"])


def made(found, labels, clean, robust, names=("ok", "a:b")):
    """Results with these verdicts."""
    clean, robust = np.array(clean, bool), np.array(robust, bool)
    return dataclasses.replace(
        found,
        num_examples=len(labels),
        class_names=names and list(names),
        verdicts={"label": np.array(labels), "clean": clean, "robust_linf": robust},
        accuracy={"clean": float(clean.mean())},
        robust_accuracy={"linf": float(robust.mean())},
        random_accuracy=None,
        random=None,
        details={},
    )


def inspected(found, defects, clean, robust, sound):
    """Of so many defects and 100 sound parts, so many stand."""
    firsts = [np.arange(100) < 100, np.arange(defects) < clean, np.arange(100) < sound]
    robust = np.r_[firsts[2], np.arange(defects) < robust]
    return made(found, np.repeat([0, 1], [100, defects]), np.r_[firsts[0], firsts[1]], robust)


def test_every_figure_is_given_by_class_with_its_interval(found, tmp_path):
    found.save(tmp_path)
    record, table = json.loads((tmp_path / "results.json").read_bytes()), found.to_dataframe()
    for label, rows in table.groupby("label"):
        entry = record["by_class"][str(label)]
        assert entry["figures"] == pytest.approx(
            {name: rows[name].mean() for name in found.figures}
        )
        wilson = stats.binomtest(rows.robust_linf.sum(), len(rows)).proportion_ci(method="wilson")
        assert entry["intervals"]["robust_linf"] == pytest.approx(list(wilson))
        low, high = entry["intervals"]["at_random"]
        assert low <= rows.at_random.mean() <= high
        assert f"({100 * wilson.low:.0f}–{100 * wilson.high:.0f})" in found.summary()
    record["by_class"]["0"]["figures"]["robust_linf"] += 0.01
    (tmp_path / "results.json").write_text(json.dumps(record))
    assert "by_class" in cr.verify(tmp_path, support.digit_logits, *support.digits()).problems[0]


def test_a_threshold_for_one_class_is_held_against_that_class(found):
    results = inspected(found, 10, 9, 6, 100)
    assert cr.check(results, {"linf@a:b": 0.6, "linf@ok": 1, "clean@1": 0.9})
    assert not cr.check(results, {"linf": 0.9, "linf@a:b": 0.61})
    assert "no image" in str(cr.check(made(found, [0], [1], [1]), {"linf@a:b": 0}))
    with pytest.raises(cr.UserError, match="no class 'dent'"):
        cr.check(results, {"linf@dent": 0.5})


@pytest.mark.slow
def test_the_command_takes_a_class(found, tmp_path):
    dataclasses.replace(found, class_names=[f"digit:{n}" for n in range(10)]).save(tmp_path)
    least = found.by_class["3"]["figures"]["clean"]
    flags = f"--results_dir={tmp_path}", f"--at_least=clean@digit:3:{least},random@0:0%"
    assert Verb("check", *flags).finish()[0] == 0


@pytest.mark.parametrize(("robust_before", "fallen"), [(10, "100% to 0%"), (0, "when clean")])
def test_a_rare_class_that_fell_is_no_gain_whatever_the_total_did(found, robust_before, fallen):
    before, after = inspected(found, 10, 10, robust_before, 30), inspected(found, 10, 1, 0, 95)
    change = paired.Change.between(before, after, "robust_linf")
    assert (change.overall, change.outcome) == ("better", "worse")
    verdict = cr.check(after, {"clean": 0.85}, before, compared=["linf"])
    assert not verdict and fallen in str(verdict)
    assert json.loads(json.dumps(verdict.record()))["checks"][1]["fallen"][0]["name"] == "a:b"
    assert cr.check(after, baseline=before, compared=["linf@ok"])
    text = cr.compare({"before": before, "after": after})
    assert "clearly worse for a:b" in text and "better" not in text


def test_a_class_too_rare_to_test_does_not_pass_when_most_of_it_is_lost(found):
    before = inspected(found, 4, 4, 2, 30)
    assert "too few to test" in str(cr.check(inspected(found, 4, 1, 0, 95), baseline=before))
    assert not cr.check(inspected(found, 4, 1, 0, 95), baseline=before)
    assert cr.check(inspected(found, 4, 3, 2, 95), baseline=before)


def test_equal_models_seldom_fail_on_many_classes_and_quiet_classes_cost_no_power(found):
    rng, labels = np.random.default_rng(0), np.arange(1200) % 30
    alarms = 0
    for _ in range(100):
        pair = [made(found, labels, labels >= 0, rng.random(1200) < 0.6, None) for _ in range(2)]
        alarms += bool(paired.Change.between(*pair, "robust_linf").fallen)
    assert alarms <= 5
    before, lost = labels >= 0, np.flatnonzero(labels == 7)[:6]
    after = ~np.isin(np.arange(1200), [*lost, 0, 1, 2])
    pair = [made(found, labels, before, robust, None) for robust in (before, after)]
    assert [fall.name for fall in paired.Change.between(*pair, "robust_linf").fallen] == ["7"]
