"""A model that gives nothing to follow gets the right figure, or none."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import digit_logits

EXAMPLES = support.digits("test", 20)


def answers_alone(images):
    return np.eye(10, dtype=np.float32)[digit_logits(np.asarray(images)).argmax(axis=1)]


@pytest.mark.parametrize(
    ("attack", "surrogate"), [("square", None), ("pgd", None), ("pgd", digit_logits)]
)
def test_answers_alone_give_their_breaks_and_no_figure(attack, surrogate):
    threat = cr.ThreatModel(0.08)
    found = support.evaluate(answers_alone, [attack], threat, surrogate=surrogate)
    assert found.accuracy[attack] is found.robust_accuracy["linf"] is None
    assert found.withheld[attack]["broke"] == len(found.witnesses[attack].example)
    if surrogate:
        plain = support.evaluate(digit_logits, [attack], threat).witnesses[attack].example
        assert set() < set(plain) <= set(found.witnesses[attack].example)


@pytest.mark.slow
def test_the_few_examples_whose_softmax_saturates_out_of_sight_never_count_as_robust():
    ordered = np.sort(digit_logits(support.digits()[0] / 255), axis=1)
    least_lead = float(np.quantile(ordered[:, -1] - ordered[:, -2], 0.85))

    def model(images):
        logits = digit_logits(images)
        top = tf.math.top_k(logits, 2).values
        is_sure = top[:, :1] - top[:, 1:] > least_lead
        return tf.where(is_sure, 9 * tf.one_hot(tf.argmax(logits, 1), 10), logits)

    threat = cr.ThreatModel(0.15)
    found, plain = (support.evaluate(m, ["pgd"], threat, effort=0.2) for m in (model, digit_logits))
    assert not any("vanish" in sentence for sentence in found.warnings)
    assert "fitted_pgd" in [stage["name"] for stage in found.stages]
    assert found.accuracy["pgd"] is None or found.accuracy["pgd"] <= plain.accuracy["pgd"]


@pytest.mark.slow
def test_a_search_with_nothing_to_follow_gives_its_breaks_and_no_figure(tmp_path):
    threat, options = cr.ThreatModel(0.2, 5, 0.2, norm="l2"), {"curves": ["epsilon"]}
    found = cr.evaluate(answers_alone, *EXAMPLES, threat, effort=0.05, **options)
    assert list(found.searched) == ["rt"]
    assert not found.curves
    assert "robust_l2" not in found.to_dataframe()
    entry = found.withheld["robust_l2"]
    assert entry["broke"] == len(found.witnesses["standard_l2"].example)
    assert "no gradient" in entry["cause"]
    assert "no figure" in found.summary()
    found.save(tmp_path)
    assert "no figure" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Worst ℓ2" not in cr.compare([tmp_path])
    assert cr.verify(tmp_path, answers_alone, *EXAMPLES)
    record = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))
    record["withheld"]["robust_l2"]["broke"] += 1
    (tmp_path / "results.json").write_text(json.dumps(record))
    assert "breaks" in cr.verify(tmp_path, answers_alone, *EXAMPLES).problems[0]
