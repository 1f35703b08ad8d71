import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tf_crobust as cr
from tests import support
from tf_crobust.attacks import PGD, ascent, registry
from tf_crobust.attacks.engine import pool as pools
from tf_crobust.attacks.engine import slots
from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.stage import Stage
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


def stage_for(decide, logits, size=16):
    pool = Pool(Model(decide, logits, 10), size)
    return Stage(pool, *support.digits(), support.THREAT, cr.AttackConfig())


@pytest.mark.parametrize(("accelerator", "rows"), [(True, 4), (False, None)])
def test_broken_examples_leave_and_the_model_is_traced_once(accelerator, rows, monkeypatch):
    monkeypatch.setattr(hardware, "has_accelerator", lambda: accelerator)
    monkeypatch.setattr(hardware, "wants_xla", lambda: False)
    traces = []

    def logits(images):
        traces.append(tuple(images.shape))
        return support.digit_logits(images)

    stage = stage_for(support.digit_logits, logits, size=4)
    for examples in (np.arange(37), np.arange(37, 40)):
        PGD(100).search(stage, examples)
    assert traces == [(rows, *support.SHAPE)]
    assert stage.pool.passes.gradient < 105 * (44 - stage.broken.sum() / 2)


@pytest.mark.parametrize("count", [1, 5, 37])
def test_busy_slots_alone_reach_the_points_that_a_static_batch_does(count, monkeypatch):
    def ascended():
        stage = stage_for(support.digit_logits, support.digit_logits)
        examples = np.arange(count)
        field = stage.candidates(examples, stage.starts(examples), slots.Start.RANDOM)
        ascent.ascend(stage, field, 20)
        return field.margin[~stage.broken[examples]], stage.broken, stage.pool.passes.gradient

    *dynamic, fewer = ascended()
    monkeypatch.setattr(hardware, "wants_xla", lambda: True)
    *static, more = ascended()
    np.testing.assert_allclose(dynamic[0], static[0], atol=1e-3)
    np.testing.assert_array_equal(dynamic[1], static[1])
    assert 0 < fewer < more


def test_only_the_model_as_given_confirms_a_break():
    stage = stage_for(support.digit_logits, lambda images: -support.digit_logits(images))
    PGD(3, 0.001).search(stage, np.arange(40))
    wrong = support.digit_logits(support.digits()[0] / 255).argmax(axis=1) != stage.labels
    np.testing.assert_array_equal(stage.broken, wrong)


def test_a_long_search_returns_to_the_host_at_most_once_in_eight_steps(monkeypatch):
    busy, report = [], pools.Report
    monkeypatch.setattr(
        pools, "Report", lambda *parts: busy.append(len(parts[0])) or report(*parts)
    )
    found = support.evaluate(attacks=[cr.attacks.Restarts()], effort=1)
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
