import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests import support
from tf_crobust import hardware
from tf_crobust.attacks import aaa, apgd, batching, square
from tf_crobust.attacks.arena import Arena
from tf_crobust.attacks.box import Box
from tf_crobust.attacks.candidates import identity
from tf_crobust.attacks.engine import Engine, Target
from tf_crobust.attacks.pgd import pgd


@given(st.integers(1, 700), st.integers(1, 256))
def test_any_number_of_rows_runs_at_a_few_sizes(rows, batch_size):
    sizes, ran = batching.ladder(batch_size), []
    doubled = batching.Batched(lambda batch: [2 * batch], sizes, on_batch=ran.append)
    assert doubled(np.arange(rows))[0].tolist() == list(range(0, 2 * rows, 2))
    assert len(sizes) <= 5
    assert set(ran) <= set(sizes)
    assert sum(ran) <= rows * 4 / 3 + sizes[0]


@given(st.floats(0, 0.999), st.integers(0, 99))
def test_the_box_is_never_a_hair_too_wide(epsilon, seed):
    centre = np.float32([0, 1, *np.random.default_rng(seed).integers(256, size=200) / 255])
    box = Box.around(centre, epsilon)
    for wall, sign in [(box.low, -1), (box.high, 1)]:
        assert (np.abs(np.float64(wall) - centre) <= epsilon).all()
        np.testing.assert_allclose(wall, np.clip(centre + sign * epsilon, 0, 1), atol=2e-7)


def unbreakable_aaa(classes, monkeypatch, count=100):
    """Each restart's first direction and number of examples, on a model that never errs."""
    weights = np.random.default_rng(0).normal(size=(4, classes)).astype(np.float32)
    offsets = np.float32([1000, *(-10 * np.arange(1, classes))])

    def logits(images):
        return tf.reshape(images, [-1, 4]) @ weights + offsets

    restarts = []

    def ascend(arena, start, steps):
        restarts.append((steps[0].objective.direction, len(start.example), len(steps)))
        return np.full(len(start.example), len(steps))

    monkeypatch.setattr(aaa, "ascend", ascend)
    images, labels = np.full((count, 2, 2, 1), 0.5, np.float32), np.zeros(count, np.int32)
    arena = Arena(Engine(Target(logits, logits, classes)), images, labels, support.THREAT)
    aaa.aaa(arena, np.arange(count), identity(count))
    return restarts


def test_aaa_spends_the_published_336_gradients_on_a_survivor(monkeypatch):
    spent = sum(rows * steps for _, rows, steps in unbreakable_aaa(10, monkeypatch, 200))
    assert spent / 200 == pytest.approx(336, abs=1)


@pytest.mark.parametrize(("classes", "targets"), [(100, 14), (1000, 20)])
def test_aaas_last_round_aims_at_as_many_classes_as_its_reference(classes, targets, monkeypatch):
    last_round = [direction[0] for direction, *_ in unbreakable_aaa(classes, monkeypatch)[-50:]]
    assert all(np.isclose(row, 0.08 * classes).sum() == 1 for row in last_round)
    assert {row.argmax() for row in last_round} == set(range(1, targets + 1))


def test_aaa_aims_towards_a_class_among_many_whatever_its_first_breaks_say(monkeypatch):
    monkeypatch.setattr(aaa._Search, "_expect", lambda self, _: setattr(self, "wrong_sum", -1))
    third_restart = [
        unbreakable_aaa(classes, monkeypatch)[2][0][0, 1:] / classes for classes in (10, 100)
    ]
    assert np.isclose(third_restart[0], -0.08).any()
    assert np.isclose(third_restart[1], 0.08).any()


def test_aaa_changes_schedule_in_a_late_round(monkeypatch):
    def break_late(search, number):
        search.broken_by_directions = 50 * (number >= 5)

    monkeypatch.setattr(aaa._Search, "_expect", break_late)
    steps = [steps for *_, steps in unbreakable_aaa(10, monkeypatch)]
    assert steps[3:7] == [7 + 32, 7 + 37, 7 + 37, 10 + 20]


def test_published_schedules():
    assert apgd.checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert [square.side(query, 28, 28) for query in (1, 11, 51, 4999)] == [25, 18, 13, 2]


@pytest.mark.parametrize("schedule", ["first", "second"])
def test_aaa_runs_the_schedule_asked_for_within_its_budget(schedule):
    stage = support.evaluate(
        attacks=["aaa"], aaa_schedule=schedule, batch_size=16, effort=0.2
    ).stages[-1]
    assert stage["schedule"] == schedule
    assert 0 < stage["gradient"] <= 0.2 * 1000 * 40 * 4 / 3


def arena_for(decide, logits):
    return Arena(Engine(Target(decide, logits, 10), 16), *support.digits(), support.THREAT)


def test_broken_examples_leave_and_nothing_is_traced_again():
    traces = []

    def logits(images):
        traces.append(images.shape)
        return support.digit_logits(images)

    arena = arena_for(support.digit_logits, logits)
    pgd(arena, np.arange(40), identity(40), steps=100)
    assert len(traces) == 2
    assert arena.engine.passes.gradient < 100 * (40 - arena.broken.sum() / 2)


def test_only_the_model_as_given_confirms_a_break():
    arena = arena_for(support.digit_logits, lambda images: -support.digit_logits(images))
    pgd(arena, np.arange(40), identity(40), steps=3)
    wrong = support.digit_logits(support.digits()[0] / 255).argmax(axis=1) != arena.labels
    np.testing.assert_array_equal(arena.broken, wrong)


def test_every_attack_runs_under_xla_at_static_shapes(monkeypatch):
    attacks = ["pgd", "aaa", "apgd", "square", "joint"]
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
    assert {"read", "_slope_kernel"} <= set(compiled)
    assert under_xla.accuracy == pytest.approx(plain.accuracy, abs=0.03)
