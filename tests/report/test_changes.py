"""Before and after, and the gate that rests on the same paired test."""

import dataclasses
import html
import json
import re

import numpy as np
import pytest
import tensorflow as tf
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
    assert paired.Change.of(before, after)[2:5] == (gained, lost, pytest.approx(expected))


def test_rows_keep_their_names_and_order_and_get_their_changes(found, tmp_path):
    trained = {"defense": "all", "beta": 6.0, "seed": 0}
    found.save(tmp_path / "old")
    with_verdicts(found, -7, training=trained).save(tmp_path / "<new>")
    text = cr.compare([tmp_path / "old", tmp_path / "<new>"], tmp_path / "report")
    assert re.search(r"\nold .*\n<new> ", text)
    assert re.search(
        r"From old to <new>.*\n.*\nRandom.*\nNoise.* -17\.5 +0 +7 +clearly worse", text
    )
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


def test_a_threat_that_only_named_attacks_searched_passes_under_their_names_alone():
    weak = support.evaluate(attacks=["pgd"])
    assert cr.check(weak, {"pgd": 0.1})
    assert not cr.check(weak, {"linf": 0.1})
    later = dataclasses.replace(weak, seconds=-1)
    assert [c["figure"] for c in cr.check(later, baseline=weak).checks] == [
        "pgd",
        "clean",
        "random",
    ]
    assert not cr.check(later, baseline=weak, compared=["linf"])


def test_stability_is_no_accuracy_and_falls_where_the_answers_change(found):
    settings = found.settings | {"own_answers": True}
    old = dataclasses.replace(found, settings=settings, seconds=-1)
    assert not cr.check(old, {"linf": 0.1})
    assert cr.check(old, {"stability_linf": 0.1})
    assert cr.check(dataclasses.replace(old, seconds=-2), baseline=old)
    verdicts = found.verdicts | {"label": (found.verdicts["label"] + 1) % 10}
    assert not cr.check(dataclasses.replace(old, seconds=-2, verdicts=verdicts), baseline=old)


def test_a_baseline_must_be_other_results_and_able_to_show_a_fall(found, tmp_path):
    for name in "ab":
        found.save(tmp_path / name)
    assert "these results themselves" in str(cr.check(tmp_path / "a", baseline=tmp_path / "b"))
    assert not cr.check(tmp_path / "a", baseline=tmp_path / "a")
    standing = found.verdicts["robust_linf"].sum()
    five, none = (with_verdicts(found, left - standing) for left in (5, 0))
    assert not cr.check(none, baseline=five)
    assert cr.check(five, baseline=none)
    assert cr.check(found, baseline=five)


def test_the_terminal_the_record_the_page_and_the_gate_list_the_same_findings(tmp_path):
    found = support.evaluate(lambda x: tf.nn.softmax(support.digit_logits(x)), ["aaa"])
    found.save(tmp_path)
    kinds = {"head": "note", "weak_attacks": "blocking", "low_effort": "warning"}
    assert {finding.kind: finding.severity for finding in found.findings} == kinds
    stored = json.loads((tmp_path / "results.json").read_bytes())
    gated = json.loads(json.dumps(cr.check(tmp_path, {"clean": 0}).record()))
    assert stored["findings"] == gated["findings"]
    assert stored["warnings"] == gated["warnings"] == found.warnings
    for shown in (found.summary(), html.unescape((tmp_path / "report.html").read_text("utf-8"))):
        assert all(text in " ".join(shown.split()) for text in found.warnings)


def test_the_command_exits_with_0_or_3_and_prints_json(found, tmp_path):
    found.save(tmp_path / "old")
    with_verdicts(found, -6).save(tmp_path / "new")
    flags = [f"--results_dir={tmp_path}/new", f"--baseline={tmp_path}/old"]
    thresholds = "--at_least=linf:10%, clean:0.5"
    assert Verb("check", *flags, "--compared=clean", thresholds).finish()[0] == 0
    code, printed = Verb("check", *flags, "--compared=linf", "--compared=clean", "--json").finish()
    assert (code, json.loads(printed[printed.index("{") :])["passed"]) == (3, False)
