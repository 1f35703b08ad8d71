"""Before and after, and the gate that rests on the same paired test."""

import dataclasses
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tf_crobust as cr
from tests import support
from tests.processes import Verb
from tf_crobust.results import interval, paired


@pytest.fixture(scope="module")
def found():
    return support.evaluate(attacks=["standard"], threats=["linf"], curves=["epsilon"])


def with_verdicts(found, change, **fields):
    stands = found.verdicts["robust_linf"].copy()
    stands[np.flatnonzero(stands if change < 0 else ~stands)[: abs(change)]] = change > 0
    figures = found.robust_accuracy | {"linf": stands.mean()}
    verdicts = found.verdicts | {"robust_linf": stands}
    return dataclasses.replace(found, verdicts=verdicts, robust_accuracy=figures, **fields)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 30))
def test_the_paired_test_is_the_sign_test_on_the_images_that_differ(gained, lost, same):
    before, after = np.repeat([[0, 1], [1, 0], [1, 1]], [gained, lost, same], axis=0).T > 0
    expected = min(1, 2 * stats.binom.cdf(min(gained, lost), gained + lost, 0.5))
    assert paired.Change.of(before, after)[2:] == (gained, lost, pytest.approx(expected))


def test_rows_keep_their_names_and_order_and_get_their_changes(found, tmp_path):
    trained = {"defense": "all", "beta": 6.0, "seed": 0}
    found.save(tmp_path / "old")
    with_verdicts(found, -7, training=trained).save(tmp_path / "<new>")
    text = cr.compare([tmp_path / "old", tmp_path / "<new>"], tmp_path / "report")
    assert re.search(r"\nold .*\n<new> ", text)
    assert re.search(r"From old to <new>.*\n.*\nNoise.* -17\.5 +0 +7 +clearly worse", text)
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    assert "0 gained and 7 lost" in page
    assert "The change by class" in page
    assert (page.count("<img"), "<new>" in page) == (1, False)
    weaker = dataclasses.replace(found, settings=found.settings | {"effort": 0.01})
    assert "not compared" in cr.compare({"old": found, "new": weaker})


def test_the_record_has_intervals_and_the_weakest_classes(found, tmp_path):
    found.save(tmp_path)
    record, table = json.loads((tmp_path / "results.json").read_bytes()), found.to_dataframe()
    assert tuple(record["intervals"]["robust_linf"]) == interval(found.searched["linf"], 40)
    weakest = record["weakest_classes"][0]
    assert weakest["standing"] == table.groupby("label").robust_linf.sum().min()
    mistakes = table[(table.label == weakest["class"]) & ~table.robust_linf].linf_predicted
    assert weakest["turns_into"][0]["class"] in mistakes.mode().tolist()
    assert "Weakest classes" in found.summary()


def test_a_gate_passes_only_figures_that_are_there_and_high_enough(found):
    figure = found.searched["linf"]
    assert cr.check(found, {"linf": figure, "clean": 0.5})
    assert not cr.check(found, {"linf": figure + 0.001})
    assert "missing" in str(cr.check(found, {"composition": 0}))
    withheld = dataclasses.replace(found, withheld={"robust_rt": {"cause": "No gradient."}})
    assert "withheld" in str(cr.check(withheld, {"rt": 0}))
    raised = dataclasses.replace(found, robust_accuracy={"linf": 1.0})
    assert not any(cr.check(each, {name: 0}) for each, name in [(withheld, "rt"), (raised, "linf")])
    for thresholds in ({"linf": 40}, {"linf": float("nan")}, {"lnif": 0.4}, {}):
        with pytest.raises(cr.UserError):
            cr.check(found, thresholds)


def test_a_baseline_fails_only_a_clear_loss_or_results_that_do_not_compare(found):
    assert cr.check(with_verdicts(found, -5), baseline=found)
    assert not cr.check(with_verdicts(found, -6), baseline=found)
    assert cr.check(with_verdicts(found, -6), baseline=found, compared=["clean"])
    threat = found.settings["threat"] | {"epsilon": 0.01}
    for changes in (
        {"settings": found.settings | {"effort": 0.01}},
        {"settings": found.settings | {"attacks": ["pgd"]}},
        {"settings": found.settings | {"threat": threat}},
        {"fingerprints": found.fingerprints | {"examples_fingerprint": "other"}},
        {"attack_version": 4},
    ):
        verdict = cr.check(dataclasses.replace(found, **changes), baseline=found)
        assert (bool(verdict), verdict.checks[0]["kind"]) == (False, "comparable")


def test_the_command_exits_with_0_or_3_and_prints_json(found, tmp_path):
    found.save(tmp_path)
    flags = [f"--results_dir={tmp_path}", f"--baseline={tmp_path}"]
    assert Verb("check", *flags, "--at_least=linf:10%, clean:0.5").finish()[0] == 0
    code, printed = Verb("check", *flags, "--at_least=linf:1", "--json").finish()
    assert (code, json.loads(printed[printed.index("{") :])["passed"]) == (3, False)
