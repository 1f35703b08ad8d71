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


def test_published_schedules():
    first = aaa.SCHEDULES["first"]
    per_survivor = sum(r.share * r.restarts * (r.direction_steps + r.margin_steps) for r in first)
    assert per_survivor == pytest.approx(336, abs=1)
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
