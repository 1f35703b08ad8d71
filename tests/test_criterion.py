"""What counts as a mistake, against a plain reading of the model's answer."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_crobust as cr
from tf_crobust.criterion import Criterion

NAMES = ["ok", "dent", "crack", "a:b"]


@pytest.mark.parametrize(
    ("errors", "pairs"),
    [
        (["dent:ok"], {(1, 0)}),
        (["*:OK"], {(1, 0), (2, 0), (3, 0)}),
        (["2:*", "a:b:dent"], {(2, 0), (2, 1), (2, 3), (3, 1)}),
        (["*:*"], {(a, b) for a in range(4) for b in range(4) if a != b}),
    ],
)
def test_a_model_is_wrong_if_a_listed_class_is_among_its_best(errors, pairs):
    criterion, rng = Criterion.of(errors, NAMES), np.random.default_rng(0)
    logits = rng.integers(4, size=(200, 4)).astype(np.float32)  # With many ties.
    labels = rng.integers(4, size=200)
    listed = np.array([[(label, answer) in pairs for answer in range(4)] for label in labels])

    @tf.function(jit_compile=True)
    def compiled(z, y):
        return criterion.margin(z, y), criterion.log_odds(z, y), criterion.counts(y)

    margin, log_odds, counts = (each.numpy() for each in compiled(logits, labels))
    assert (criterion.targets(labels, 4) == listed).all()
    assert (counts == listed.any(1)).all() and (criterion.counts(labels) == counts).all()
    assert ((margin >= 0) == (listed & (logits == logits.max(1, keepdims=True))).any(1)).all()
    chance = (special.softmax(logits, 1) * listed).sum(1)
    np.testing.assert_allclose(special.expit(log_odds), chance, atol=1e-6)
    assert criterion.margin([[0, 9, 0, np.nan]], [1]) == np.inf
    assert Criterion.of(criterion.texts(), 4) == criterion


@pytest.mark.parametrize(
    ("text", "known", "message"),
    [
        ("scratch:ok", NAMES, "no class 'scratch': the classes are ok, dent"),
        ("dent:ok", 2, "number from 0 to 1, or name the classes with --class_names"),
        ("2:0", 2, "no class '2'"),
        ("ok:0", NAMES, "a right answer"),
        ("0:1", ["1", "2"], "no class '0'"),
        ("dent", NAMES, "TRUE:ANSWER"),
    ],
)
def test_mistakes_that_name_no_two_classes_are_refused(text, known, message):
    with pytest.raises(cr.UserError, match=message):
        Criterion.of([text], known)


@pytest.mark.parametrize("threshold", [0, 1, 1 - 1e-12, -0.2, 20, float("nan")])
def test_a_threshold_is_a_probability(threshold):
    with pytest.raises(cr.UserError, match="threshold"):
        cr.ModelConfig(threshold=threshold)
