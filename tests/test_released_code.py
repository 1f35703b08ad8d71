"""Calls that a program written against the first release makes, and that ours no longer do."""

import importlib
import io

import numpy as np
import pytest
from PIL import Image

import tf_crobust as cr
from tests import support
from tf_crobust import moved
from tf_crobust.data.examples import check_evaluated_size
from tf_crobust.report import entries, figures, tables
from tf_crobust.runtime import compat


@pytest.mark.parametrize(("old", "new"), moved.NEW_NAMES.items())
def test_a_module_of_the_first_release_is_the_one_that_it_became(old, new):
    assert importlib.import_module(f"tf_crobust.{old}") is importlib.import_module(
        f"tf_crobust.{new}"
    )


def width_of(png):
    return Image.open(io.BytesIO(png)).width


def test_curves_are_drawn_from_their_points_with_a_panel_each():
    curve = {"budget": [0, 0.1], "accuracy": [0.9, 0.5]}
    three = dict.fromkeys(["epsilon", "epsilon_composition", "rotation"], curve)
    one = figures.curves(points={"epsilon": curve})
    assert width_of(figures.curves(three)) == pytest.approx(3 * width_of(one), abs=3)


def test_the_picture_of_breaking_transforms_tells_left_from_right():
    left, right = (np.array([[0, shift, 0]]) * support.THREAT.limits for shift in (-1, 1))
    assert len({figures.breaking_transforms(t, support.THREAT) for t in (left, left, right)}) == 2


def test_helpers_keep_their_names_and_arguments():
    assert tables.duration(seconds=150) == "2.5 min"
    with pytest.raises(cr.UserError, match="nothing to compare"):
        entries.read_groups(folders=[])
    check_evaluated_size(1024, (1024, 1024, 1))
    with pytest.raises(cr.UserError, match="At most 1024"):
        check_evaluated_size(1025, (1024, 1024, 1))


@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 keeps one iterator, and does not stall")
def test_arrays_are_batched_without_the_autotuner_on_request():
    from keras.src.trainers.data_adapters import get_data_adapter

    adapter = get_data_adapter(np.zeros((4, 2)), batch_size=2)
    with compat.arrays_without_autotuning():
        assert adapter.get_tf_dataset().options().autotune.enabled is False
    assert adapter.get_tf_dataset().options().autotune.enabled is None
