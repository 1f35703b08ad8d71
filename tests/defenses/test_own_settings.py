"""The settings that `joint` and `certified` are tuned with."""

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust import config, warp
from tf_crobust.defenses import BY_NAME
from tf_crobust.defenses.search import Batch
from tf_crobust.training.plan import make_plan

WARPS = cr.ThreatModel(0, 30, 2)


def dots(count):
    """One white pixel each, which a half-pixel shift on both axes spreads evenly over four."""
    images = np.zeros((count, *support.SHAPE), np.float32)
    images[:, 7, 7] = 1
    return Batch(tf.constant(images), tf.zeros([count], tf.int32))


def share_blurred(images):
    brightest = np.sort(np.reshape(images, [len(images), -1]))[:, -4:]
    return np.mean(np.abs(brightest - 0.25).max(axis=1) < 0.03)


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_joint_blurs_that_share_of_the_images_even_if_the_pipeline_warped_them(share):
    model = cr.Joint(support.digit_network(), WARPS, blurred_share=share, pgd_steps=1)
    batch, drawn = dots(400), warp.sample_transforms(WARPS, [1, 2], 400, 3)
    batch = batch._replace(transforms=drawn, warped=warp.warp_many(batch.images, drawn))
    found = cr.Joint.from_config(model.get_config()).adversarial(batch, 0)
    assert share_blurred(found) == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(("given", "share"), [({}, 0.15), ({"blurred_share": 0.6}, 0.6)])
def test_certified_blurs_that_share_of_the_cells(given, share):
    model = cr.Certified(support.digit_network(), WARPS, beta=1e9, cell=0, **given)
    low, _ = model.adversarial(dots(400), 0)
    assert share_blurred(low) == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(
    ("defense", "name", "value"),
    [("joint", "blurred_share", 0.3), ("certified", "blurred_share", 0), ("certified", "cell", 0)],
)
def test_a_config_hands_them_to_the_defence_even_at_zero(digits_npz, defense, name, value):
    plan = make_plan(support.train_config(digits_npz, defense=defense, **{name: value}))
    assert getattr(plan.wrap(support.digit_network()), name) == value


def test_a_share_above_one_is_refused():
    with pytest.raises(cr.UserError, match="blurred_share"):
        cr.Joint(support.digit_network(), WARPS, blurred_share=35)
    with pytest.raises(cr.UserError, match="blurred_share"):
        support.train_config("mnist_5k", defense="joint", blurred_share=35)


@pytest.mark.parametrize(
    ("defense", "given", "draws"), [("certified", 4, 4), ("certified", None, 1), ("all", 2, 2)]
)
def test_the_pipeline_and_the_defence_draw_as_many_warps_as_asked(
    digits_npz, defense, given, draws
):
    plan = make_plan(support.train_config(digits_npz, defense=defense, rt_draws=given))
    [batch] = plan.pipeline.rest_of_epoch(0).take(1)
    assert batch["transforms"].shape[1] == plan.wrap(support.digit_network()).rt_draws == draws


@pytest.mark.parametrize("draws", [0, 101])
def test_draws_beyond_the_limits_are_refused(draws):
    with pytest.raises(cr.UserError, match="rt_draws"):
        support.train_config("mnist_5k", rt_draws=draws)


@pytest.mark.parametrize("name", ["joint", "certified"])
def test_a_subclass_inherits_the_recipe_and_the_optimiser(digits_npz, monkeypatch, name):
    monkeypatch.setitem(globals(), "Mine", type("Mine", (BY_NAME[name],), {}))
    unset = dict.fromkeys(("network", "epochs", "batch_size", "pgd_steps"))
    ours, mine = (
        make_plan(support.train_config(digits_npz, defense=defense, **unset))
        for defense in (name, f"{__name__}:Mine")
    )
    assert mine.with_settings(defense=name).config == ours.config
    optimizers = [plan.build_model().optimizer for plan in (ours, mine)]
    assert type(optimizers[0]) is type(optimizers[1])


def test_the_names_that_flags_are_checked_against_agree_with_the_classes():
    assert tuple(BY_NAME) == config.DEFENSES
    without_beta = tuple(name for name, kind in BY_NAME.items() if "beta" not in kind.settings)
    assert without_beta == config.WITHOUT_BETA
