import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tf_crobust as cr
from tests import support
from tf_crobust.attacks import AAA, PGD, aaa, apgd, registry, slots, square
from tf_crobust.attacks import pool as pools
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Pool
from tf_crobust.config import ATTACK_THREATS
from tf_crobust.models import Model
from tf_crobust.runtime import batching, hardware


@given(st.integers(1, 700), st.integers(1, 256))
def test_any_number_of_rows_runs_at_one_size(rows, size):
    ran = []
    [doubled] = batching.in_batches(lambda x: [2 * x], size, np.arange(rows), on_batch=ran.append)
    assert doubled.tolist() == list(range(0, 2 * rows, 2))
    assert set(ran) == {size}
    assert sum(ran) < rows + size


@given(st.floats(0, 0.999), st.integers(0, 99))
def test_the_box_is_never_a_hair_too_wide(epsilon, seed):
    centre = np.float32([0, 1, *np.random.default_rng(seed).integers(256, size=200) / 255])
    for sign in (-1, 1):
        wall = cr.ThreatModel(epsilon).noise.snap(centre + sign, centre, epsilon)
        assert (np.abs(np.float64(wall) - centre) <= epsilon).all()
        np.testing.assert_allclose(wall, np.clip(centre + sign * epsilon, 0, 1), atol=2e-7)


@given(st.floats(0, 5), st.integers(0, 99))
def test_the_ball_is_never_a_hair_too_wide(epsilon, seed):
    centres, points = np.random.default_rng(seed).random((2, 3, 9, 7, 3), np.float32)
    snapped = cr.ThreatModel(epsilon, norm="l2").noise.snap(points, centres, epsilon)
    lengths = np.linalg.norm((np.float64(snapped) - centres).reshape(3, -1), axis=1)
    wanted = np.minimum(epsilon, np.linalg.norm((points - centres).reshape(3, -1), axis=1))
    assert (lengths <= epsilon + 1e-12).all()
    np.testing.assert_allclose(lengths, wanted, atol=1e-5)


def test_a_slots_draws_are_uniform_and_its_own():
    def draws(seeds, done):
        return slots.Slots(seed=tf.constant(seeds), done=tf.constant(done)).uniform((4000,)).numpy()

    together = draws([7, 8, 7], [0, 0, 1])
    np.testing.assert_array_equal(together[1], draws([8], [0])[0])
    assert stats.kstest(together.ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.01
    assert abs(np.corrcoef([*together, np.roll(together[0], 1)]) - np.eye(4)).max() < 0.06


def test_the_flags_know_every_attack_of_the_registry():
    built = registry.built_in(cr.AttackConfig())
    assert {name: attack.threat for name, attack in built.items()} == ATTACK_THREATS


def context_for(decide, logits, examples=None, classes=10, size=16):
    pool = Pool(Model(decide, logits, classes), size)
    return Context(pool, *(examples or support.digits()), support.THREAT, cr.AttackConfig())


def unbreakable_aaa(classes, monkeypatch, count=100):
    """Each restart's first direction and number of examples, on a model that never errs."""
    weights = np.random.default_rng(0).normal(size=(4, classes)).astype(np.float32)
    offsets = np.float32([1000, *(-10 * np.arange(1, classes))])

    def logits(images):
        return tf.reshape(images, [-1, 4]) @ weights + offsets

    restarts = []

    def ascend(context, start, steps, direction, **_):
        together = len(start) // len(set(start.example))
        for copy in range(together):
            restarts.append((direction[copy::together], len(start) // together, steps))
        return {"first_wrong": np.full(len(start), steps + 1)}

    monkeypatch.setattr(aaa, "ascend", ascend)
    examples = np.full((count, 2, 2, 1), 0.5, np.float32), np.zeros(count, np.int32)
    AAA().search(context_for(logits, logits, examples, classes), np.arange(count))
    return restarts


def before_each_round(monkeypatch, change):
    real = aaa._Search._round
    monkeypatch.setattr(aaa._Search, "_round", lambda *args: (change(*args), real(*args))[1])


def test_aaa_spends_the_published_336_gradients_on_a_survivor(monkeypatch):
    spent = sum(rows * steps for _, rows, steps in unbreakable_aaa(10, monkeypatch, 200))
    assert spent / 200 == pytest.approx(336, abs=1)


@pytest.mark.parametrize(("classes", "targets"), [(100, 14), (1000, 20)])
def test_aaas_last_round_aims_at_as_many_classes_as_its_reference(classes, targets, monkeypatch):
    last_round = [direction[0] for direction, *_ in unbreakable_aaa(classes, monkeypatch)[-50:]]
    assert all(np.isclose(row, 0.08 * classes).sum() == 1 for row in last_round)
    assert {row.argmax() for row in last_round} == set(range(1, targets + 1))


def test_aaa_aims_towards_a_class_among_many_whatever_its_first_breaks_say(monkeypatch):
    before_each_round(monkeypatch, lambda search, _: setattr(search, "wrong_sum", -1))
    third_restart = [
        unbreakable_aaa(classes, monkeypatch)[2][0][0, 1:] / classes for classes in (10, 100)
    ]
    assert np.isclose(third_restart[0], -0.08).any()
    assert np.isclose(third_restart[1], 0.08).any()


def test_aaa_changes_schedule_in_a_late_round(monkeypatch):
    def break_late(search, number):
        search.broken_by_directions = 50 * (number >= 5)

    before_each_round(monkeypatch, break_late)
    steps = [steps for *_, steps in unbreakable_aaa(10, monkeypatch)]
    assert steps[3:7] == [7 + 32, 7 + 37, 7 + 37, 10 + 20]


def test_published_schedules():
    assert apgd.checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert square.side(tf.constant([1.0, 11, 51, 4999]), 28, 28).numpy().tolist() == [25, 18, 13, 2]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["first", "second"])
def test_aaa_runs_the_schedule_asked_for_within_its_budget(schedule):
    stage = support.evaluate(
        attacks=["aaa"], aaa_schedule=schedule, batch_size=2, effort=0.2
    ).stages[-1]
    assert stage["schedule"] == schedule
    assert 0 < stage["gradient"] <= 0.2 * 1000 * 40 * 4 / 3


def test_broken_examples_leave_and_the_model_meets_one_shape_once():
    traces = []

    def logits(images):
        traces.append(images.shape)
        return support.digit_logits(images)

    context = context_for(support.digit_logits, logits, size=4)
    for examples in (np.arange(37), np.arange(37, 40)):
        PGD(100).search(context, examples)
    assert traces == [(4, *support.SHAPE)]
    assert context.pool.passes.gradient < 105 * (44 - context.broken.sum() / 2)


def test_only_the_model_as_given_confirms_a_break():
    context = context_for(support.digit_logits, lambda images: -support.digit_logits(images))
    PGD(3).search(context, np.arange(40))
    wrong = support.digit_logits(support.digits()[0] / 255).argmax(axis=1) != context.labels
    np.testing.assert_array_equal(context.broken, wrong)


def test_standard_returns_to_the_host_at_most_once_in_eight_steps(monkeypatch):
    calls, report = [], pools.Report
    monkeypatch.setattr(pools, "Report", lambda *parts: calls.append(1) or report(*parts))
    found = support.evaluate(attacks=["standard"], threats=["linf"], effort=1)
    assert sum(found.passes.values()) / 64 >= 8 * len(calls) > 0


@pytest.mark.slow
def test_every_attack_runs_under_xla_at_static_shapes(monkeypatch):
    attacks = ["pgd", "aaa", "apgd", "square", "joint", "standard"]
    plain = support.evaluate(attacks=attacks, batch_size=8)
    compiled, real = [], tf.function

    def function(*args, **options):
        compiled.append(
            options.get("jit_compile") and getattr(args[0] if args else None, "__name__", "")
        )
        return real(*args, **options)

    monkeypatch.setattr(hardware, "wants_xla", lambda: True)
    monkeypatch.setattr(tf, "function", function)
    under_xla = support.evaluate(attacks=attacks, batch_size=8)
    assert "advance" in compiled
    assert under_xla.accuracy == pytest.approx(plain.accuracy, abs=0.03)
    assert under_xla.robust_accuracy == pytest.approx(plain.robust_accuracy, abs=0.03)
