import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tf_crobust as cr
from tests import support
from tf_crobust.attacks import PGD, apgd, ascent, registry, square
from tf_crobust.attacks.engine import pool as pools
from tf_crobust.attacks.engine import slots
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Pool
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


def test_published_schedules():
    assert apgd.checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert square.side(tf.constant([1.0, 11, 51, 4999]), 28, 28).numpy().tolist() == [25, 18, 13, 2]


@pytest.mark.parametrize(("accelerator", "rows"), [(True, 4), (False, None)])
def test_broken_examples_leave_and_the_model_is_traced_once(accelerator, rows, monkeypatch):
    monkeypatch.setattr(hardware, "has_accelerator", lambda: accelerator)
    monkeypatch.setattr(hardware, "wants_xla", lambda: False)
    traces = []

    def logits(images):
        traces.append(tuple(images.shape))
        return support.digit_logits(images)

    context = context_for(support.digit_logits, logits, size=4)
    for examples in (np.arange(37), np.arange(37, 40)):
        PGD(100).search(context, examples)
    assert traces == [(rows, *support.SHAPE)]
    assert context.pool.passes.gradient < 105 * (44 - context.broken.sum() / 2)


@pytest.mark.parametrize("count", [1, 5, 37])
def test_busy_slots_alone_reach_the_points_that_a_static_batch_does(count, monkeypatch):
    def ascended():
        context = context_for(support.digit_logits, support.digit_logits)
        examples = np.arange(count)
        field = context.candidates(examples, context.starts(examples), slots.Start.RANDOM)
        ascent.ascend(context, field, 20)
        return field.margin[~context.broken[examples]], context.broken, context.pool.passes.gradient

    *dynamic, fewer = ascended()
    monkeypatch.setattr(hardware, "wants_xla", lambda: True)
    *static, more = ascended()
    np.testing.assert_allclose(dynamic[0], static[0], atol=1e-3)
    np.testing.assert_array_equal(dynamic[1], static[1])
    assert 0 < fewer < more


@pytest.mark.parametrize("count", [1, 20, 50, 127, 255, 499])
def test_a_small_job_has_as_many_candidates_for_each_image_as_a_whole_part(count):
    def for_each(count):
        examples = np.zeros((count, *support.SHAPE), np.uint8), np.zeros(count, np.int32)
        return context_for(None, None, examples).side_by_side / count

    assert for_each(count) >= 0.98 * for_each(500)


def test_only_the_model_as_given_confirms_a_break():
    context = context_for(support.digit_logits, lambda images: -support.digit_logits(images))
    PGD(3).search(context, np.arange(40))
    wrong = support.digit_logits(support.digits()[0] / 255).argmax(axis=1) != context.labels
    np.testing.assert_array_equal(context.broken, wrong)


def test_standard_returns_to_the_host_at_most_once_in_eight_steps(monkeypatch):
    busy, report = [], pools.Report
    monkeypatch.setattr(
        pools, "Report", lambda *parts: busy.append(len(parts[0])) or report(*parts)
    )
    found = support.evaluate(attacks=["standard"], threats=["linf"], effort=1)
    assert sum(found.passes.values()) >= 8 * sum(busy) > 0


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
