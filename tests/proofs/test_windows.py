"""The centring layer, and cells that serve many whole-pixel shifts at once."""

import itertools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from scipy import ndimage

import tf_crobust as cr
from tests import support
from tests.proofs.bounds import by_each_method
from tf_crobust.networks import CentredWindow
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import ProvedBoxes
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.codes import HALVES_SHIFTS, LEAF, WHOLE_SHIFTS
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import prove
from tf_crobust.store import saving

SHAPE, SIZE, BLACK, REACH = (12, 15, 1), (8, 9), 0.1, 3


def scipy_window(image, nudge):
    ink = ((image[..., 0] - BLACK) / (0.5 - BLACK)).clip(0, 1)
    spread = ndimage.maximum_filter(np.pad(ink, 3), 7, mode="constant")
    centre = ndimage.center_of_mass(spread) if ink.any() else (-99, -99)
    offset = (
        np.round(centre - np.subtract(spread.shape, 1) / 2 + nudge).clip(-REACH, REACH).astype(int)
    )
    top, left = offset + REACH + np.subtract(SHAPE[:2], SIZE) // 2
    return np.pad(image, [(REACH,) * 2] * 2 + [(0, 0)])[top : top + SIZE[0], left : left + SIZE[1]]


def strokes(rng, kind):
    """A blot in the middle, one at the frame's edge, one too faint to be ink, or nothing."""
    image, (row, column) = np.zeros(SHAPE, np.float32), rng.integers(4, 7, 2)
    if kind == "edge":
        row, column = rng.choice([0, 9]), rng.choice([0, 5, 11])
    image[row : row + 3, column : column + 4] = rng.random((3, 4, 1))
    return image * {"faint": BLACK, "none": 0}.get(kind, 1)


KINDS = st.sampled_from(["middle", "edge", "faint", "none"])


@pytest.fixture(scope="module")
def network():
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(3, 3, activation="relu"), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input(SHAPE), CentredWindow(SIZE, BLACK, REACH), *stack])


@pytest.mark.parametrize("xla", [False, True])
def test_the_window_lies_at_the_rounded_centre_of_the_spread_ink(xla):
    rng = np.random.default_rng(0)
    images = np.stack([strokes(rng, kind) for kind in ["middle", "edge", "faint", "none"] * 10])
    windows = tf.function(CentredWindow(SIZE, BLACK, REACH), jit_compile=xla)(images)
    for window, image in zip(windows, images, strict=True):  # At a tie, either way is right.
        nudges = itertools.product([-1e-5, 1e-5], repeat=2)
        assert any(np.array_equal(window, scipy_window(image, nudge)) for nudge in nudges)


def test_every_sample_of_a_merged_cell_lies_within_its_bounds(network):
    program, space = support.program_of(network), cr.ThreatModel(0, 30, 3).space
    prover, checker, logits_of = Prover(program), Checker(program), tf.function(network)
    tight = []

    @settings(max_examples=60)
    @given(st.integers(0, 10**6), KINDS, st.sampled_from([0, 0.02, 0.12]), st.booleans())
    def check(seed, kind, epsilon, is_point):
        rng = np.random.default_rng(seed)
        claim = Claim(strokes(rng, kind), seed % 3, space, epsilon, 0.0)
        centre, radii = rng.uniform([-30, 0.1, 0.1], [30, 0.9, 0.9]), rng.random(3) * [1, 0.1, 0.1]
        shifts = np.sort(rng.integers(-3, 3, (2, 1 if is_point else 2)) + np.int32([0, 0]))
        cell = CellBatch.around(centre[None], radii * (not is_point))._replace(shifts=shifts[None])
        transforms = centre + cell.radii * rng.uniform(-1.5, 1.5, (150, 3)).clip(-1, 1)
        transforms[:, 1:] += rng.integers(shifts[:, 0], shifts[:, 1] + 1, (150, 2))
        warped = np.array([support.scipy_warp(claim.image, row) for row in transforms])
        # Noise that rises across the frame pulls the centre as far as any can.
        slopes = np.einsum("na,ahw->nhw", rng.normal(size=(150, 2)), np.indices(SHAPE[:2]) - 6)
        noise = np.sign(slopes[..., None] + rng.normal(0, 2, warped.shape))
        logits = logits_of(np.float32((warped + epsilon * noise).clip(0, 1))).numpy()
        sampled = np.delete(logits - logits[:, claim.label, None], claim.label, 1).max()
        bounds, checked = by_each_method(prover, checker, claim, cell)
        assert sampled <= min(*bounds, *checked)
        assert (checked <= bounds).all()
        assert sampled <= checker._on_intervals(claim, cell, 3, False, -np.inf)[2].max()
        tight.append(bounds[1] - sampled)

    check()
    assert min(tight) < 1e-3


def reading_one_corner():
    """Right if the window holds a bright pixel. A shift can cut a blot at the edge off."""
    stack = [layers.GlobalMaxPooling2D(), layers.Dense(2)]
    network = keras.Sequential([keras.Input(SHAPE), CentredWindow(SHAPE[:2], BLACK, REACH), *stack])
    network.set_weights([np.float32([[1, -1]]), np.float32([-0.3, 0.3])])
    return support.program_of(network)


@pytest.mark.parametrize("limit", [2, 2.5])
def test_merged_proofs_tile_the_limits_and_fail_where_a_shift_cuts_the_ink_off(limit):
    program, space = reading_one_corner(), cr.ThreatModel(0, 2, limit).space
    image = np.zeros(SHAPE, np.float32)
    image[4:8, :5] = 1
    prover, checker, claim = Prover(program), Checker(program), Claim(image, 0, space, 0.05, 0.0)
    proof = prove(prover, claim, 20_000)
    assert (proof.outcome, proof.tree[0]) == (ProofStatus.PROVED, WHOLE_SHIFTS)
    assert checker.fault(claim, proof.tree, proof.boxes) is None
    assert "merges whole" in checker.fault(claim._replace(fill=0.5), proof.tree, proof.boxes)
    lost = claim._replace(image=np.where(np.arange(15)[:, None] < 2, image, 0))
    assert checker.fault(lost, proof.tree, proof.boxes)
    boxes = ProvedBoxes.unpacked(proof.boxes)
    is_other = (boxes.offsets != boxes.offsets[len(boxes.cells) // 2]).any(axis=1)
    fewer = ProvedBoxes(*(part[is_other] for part in boxes[:3]), [])
    assert "has no bound" in checker.fault(claim, proof.tree, fewer.packed())
    failure = prove(prover, lost, 20_000)
    assert failure.outcome == ProofStatus.FAILS_AT_A_TRANSFORM
    assert support.scipy_warp(lost.image, failure.transform).max() - 0.05 < 0.3 + 1e-3
    tree = np.uint8([WHOLE_SHIFTS, HALVES_SHIFTS[0], HALVES_SHIFTS[1], 1, *[LEAF] * 4])
    points, counts = np.random.default_rng(0).uniform(*space.ends, (300, 1, 3)), 0
    for centres, radii, shifts, _ in support.leaves_of(tree, space.ends):
        for whole in np.ndindex(7, 7):
            whole = np.subtract(whole, 3)
            is_served = ((shifts[..., 0] <= whole) & (whole <= shifts[..., 1])).all(1)
            counts += ((abs(points - centres - [0, *whole]) < radii).all(2) & is_served).sum(1)
    assert (counts == 1).all()


def test_a_window_that_was_changed_or_is_not_first_is_refused():
    class Shifted(CentredWindow):
        def call(self, images):
            return super().call(images + 0.1)

    for first in (
        [Shifted(SIZE, BLACK, REACH)],
        [layers.ReLU(), CentredWindow(SIZE, BLACK, REACH)],
    ):
        network = keras.Sequential([keras.Input(SHAPE), *first, layers.Flatten(), layers.Dense(2)])
        with pytest.raises(cr.UserError, match="CentredWindow was changed"):
            support.program_of(network)


@pytest.mark.slow
def test_its_saved_model_needs_none_of_our_code_and_is_proved_too(network, tmp_path):
    images = np.stack([strokes(np.random.default_rng(seed), "middle") for seed in range(6)])
    saving.export_saved_model(network, path := str(tmp_path / "model"), SHAPE, {"format": 1})
    np.save(tmp_path / "images.npy", images)
    script = "import numpy as n, tensorflow as t; m = t.saved_model.load('model'); "
    script += "n.save('logits.npy', m.serve(n.load('images.npy')))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), network(images), atol=1e-5)
    job = images, np.argmax(network(images), 1), cr.ThreatModel(0.001), ["linf"]
    proved = [cr.certify(model, *job).proved["linf"] for model in (path, network)]
    assert proved[0].any()
    np.testing.assert_array_equal(*proved)
