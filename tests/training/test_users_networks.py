"""Training examines a user's network as an evaluation does, and refuses idle settings."""

import keras
import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.support import digit_network
from tf_crobust.training.plan import make_plan


def takes_255():
    network = digit_network()
    first, *others = network.get_weights()
    network.set_weights([first / 255, *others])
    return network


def test_fine_tuning_stops_at_another_scale_and_keeps_the_accuracy_once_told(digits_npz, tmp_path):
    takes_255().save(path := tmp_path / "team.keras")
    settings = {"network": None, "init_from": str(path), "epochs": 1, "learning_rate": 1e-6}
    settings |= {"defense": "all", "max_clean_drop": 1}
    with pytest.raises(cr.UserError, match="better with --input_range=255"):
        cr.train(support.train_config(digits_npz, **settings), tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()
    cr.train(support.train_config(digits_npz, **settings, input_range=255), tmp_path / "run")
    cr.export_run(tmp_path / "run", tmp_path / "exported")
    before = support.evaluate(attacks=["none"]).accuracy["clean"]
    for model in ("run", "exported"):
        assert support.evaluate(tmp_path / model, ["none"]).accuracy["clean"] >= before - 0.03


@pytest.mark.parametrize("seed", [29, 40, 136])
def test_random_weights_that_suit_another_scale_by_chance_are_not_refused(digits_npz, seed):
    plan = make_plan(support.train_config(digits_npz))
    keras.utils.set_random_seed(seed)
    assert plan.refuse_unfit() is None


def test_fit_makes_the_same_check():
    model = cr.Natural(takes_255())
    model.compile()
    before = model.get_weights()
    with pytest.raises(cr.UserError, match="better with --input_range=255"):
        model.fit(*support.digits("train", 200), verbose=0)
    support.assert_same_arrays(model.get_weights(), before)


def test_a_stated_scale_and_order_of_colours_are_applied():
    images = np.random.default_rng(0).random((2, 3, 3, 3), np.float32)
    flatten = keras.Sequential([keras.Input((3, 3, 3)), keras.layers.Flatten()])
    options = {"input_range": 255, "input_mean": (1, 2, 3), "input_std": 4, "channel_order": "bgr"}
    found = cr.networks.with_input_scale(flatten, (3, 3, 3), **options)(images)
    expected = (255 * images[..., ::-1] - [1, 2, 3]) / 4
    np.testing.assert_allclose(found, expected.reshape(2, -1), atol=1e-4)


@pytest.mark.parametrize(
    ("defense", "setting"),
    [("all", "cell"), ("joint", "beta"), ("linf", "rt_draws"), ("rt", "pgd_steps")],
)
def test_a_setting_that_the_defence_does_not_take_is_refused(defense, setting, tmp_path):
    config = cr.TrainConfig(cr.DataConfig("unread.npz"), support.THREAT, defense, **{setting: 1})
    with pytest.raises(cr.UserError, match=f"--{setting} is no setting of the defence {defense}"):
        cr.train(config, tmp_path)
