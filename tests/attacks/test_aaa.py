"""Adaptive AutoAttack against its reference's figures, by what a model sees of it."""

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.models import Model


def attacked(classes, count, errs_after=np.inf, slots=4):
    """The slopes asked of a model whose classes rank in order, and the schedule that ran.

    It never errs, unless it has given `errs_after` gradients: then it errs on half of the images.
    """
    weights = np.random.default_rng(0).normal(size=(4, classes)).astype(np.float32)
    weights[0] = 0
    offsets, slopes = np.float32([1000, *(-10 * np.arange(1, classes))]), []

    def asked(slope):
        slopes.extend(slope.copy())
        return slope

    @tf.custom_gradient
    def watched(scores):
        def backward(slope):
            return tf.ensure_shape(tf.numpy_function(asked, [slope], tf.float32), scores.shape)

        return tf.identity(scores), backward

    def logits(images):
        is_late = tf.numpy_function(lambda: len(slopes) > errs_after, [], tf.bool)
        errs = tf.ensure_shape(is_late, []) & (images[:, 0, 0] < 0.4)
        scores = tf.reshape(images, [-1, 4]) @ weights + offsets
        return watched(tf.where(errs, -scores, scores))

    images = np.resize(np.float32([0.2, *[0.6] * 7]), (count, 2, 2, 1))
    pool, labels = Pool(Model(logits, logits, classes), slots), np.zeros(count, np.int32)
    stage = Stage(pool, images, labels, support.THREAT, cr.AttackConfig())
    cr.attacks.AAA().search(stage, np.arange(count))
    return np.array(slopes), stage.record["schedule"]


@pytest.mark.slow
def test_it_spends_the_published_336_gradients_on_a_survivor():
    slopes, schedule = attacked(10, 100)
    # Each restart also tries its last point, and a compiled call may take a step too many.
    assert 336 <= len(slopes) / 100 <= 336 * 1.12
    assert schedule == "first"


@pytest.mark.parametrize(("classes", "targets"), [(100, 14), (1000, 20)])
def test_among_many_classes_it_aims_towards_as_many_as_its_reference(classes, targets):
    slopes = attacked(classes, 4)[0][:, 1:]
    sizes = np.sort(abs(slopes), axis=1)
    # A direction is random on every class, and far larger on the one that it aims at.
    is_aimed = (sizes[:, 0] > 0) & (sizes[:, -1] > 5 * sizes[:, -2])
    aims = is_aimed[:, None] & (abs(slopes) == sizes[:, -1:])
    assert set(np.nonzero(aims)[1]) == set(range(targets))
    assert (slopes[aims] > 0).all()


def test_it_changes_schedule_when_directions_break_examples_in_a_late_round():
    assert attacked(10, 20, errs_after=20 * 130)[1] == "second"


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["first", "second"])
def test_aaa_runs_the_schedule_asked_for_within_its_budget(schedule):
    stage = support.evaluate(
        attacks=["aaa"], aaa_schedule=schedule, batch_size=2, effort=0.2
    ).stages[-1]
    assert stage["schedule"] == schedule
    assert 0 < stage["gradient"] <= 0.2 * 1000 * 40 * 4 / 3
