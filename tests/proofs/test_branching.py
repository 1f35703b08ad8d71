"""Optimised slopes and split units, against samples and against a fine grid."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import tf_crobust as cr
from tests import support
from tests.proofs.test_proofs import dense
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import UNSPLIT, ProvedBoxes
from tf_crobust.proofs.checker.inputs import CellInputs
from tf_crobust.proofs.checker.lines import Choices, Lines
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.program import Rectifier
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.network import Propagation
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import prove
from tf_crobust.proofs.prover.slopes import optimised
from tf_crobust.proofs.prover.substitution import Splits, Substitution

STILL, SHAPE, EPSILON = cr.ThreatModel(0, 0, 0).space, (1, 2, 1), 0.5


def drawn_weights(seed, widths=(2, 16, 16, 2)):
    rng = np.random.default_rng(seed)
    pairs = [
        (rng.normal(size=s), rng.normal(0, 0.3, s[1]))
        for s in zip(widths, widths[1:], strict=False)
    ]
    return [np.float32(part) for pair in pairs for part in pair]


def exact_margin(weights, image):
    """The greatest margin of class 1 over class 0 on a grid, which misses less than 0.02."""
    axes = [np.linspace(max(x - EPSILON, 0), min(x + EPSILON, 1), 500) for x in image.ravel()]
    values = np.stack(np.meshgrid(*axes), axis=-1)
    for kernel, bias in zip(weights[:-2:2], weights[1::2], strict=False):
        values = np.maximum(values @ kernel + bias, 0)
    return np.diff(values @ weights[-2] + weights[-1]).max()


def at_the_edge(seed, room):
    """A claim that holds by so much, and its network's program."""
    weights, image = drawn_weights(seed), np.random.default_rng(seed).random(SHAPE, np.float32)
    weights[-1][0] += exact_margin(weights, image) + room
    return Claim(image, 0, STILL, EPSILON, 0.0), support.program_of(dense(SHAPE, *weights))


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_splitting_proves_just_what_a_fine_grid_finds(seed):
    claim, program = at_the_edge(seed, 0.1)
    proof = prove(Prover(program), claim, 200_000)
    assert proof.outcome == ProofStatus.PROVED
    assert Checker(program).fault(claim, proof.tree, proof.boxes) is None
    assert (ProvedBoxes.unpacked(proof.boxes).certificates[0].splits != UNSPLIT).any()
    broken = claim._replace(lead=0.101)
    assert prove(Prover(program), broken, 20_000).outcome != ProofStatus.PROVED
    assert "does not hold" in Checker(program).fault(broken, proof.tree, proof.boxes)


@pytest.fixture(scope="module")
def split_proof():
    claim, program = at_the_edge(0, 0.1)
    return claim, Checker(program), prove(Prover(program), claim, 200_000)


@pytest.mark.parametrize(
    ("field", "edit", "message"),
    [
        ("splits", lambda splits: splits[:-1], "do not cover"),
        ("splits", lambda splits: np.where(splits == UNSPLIT, splits, splits[0]), "do not cover"),
        ("splits", lambda splits: splits + 1000, "not of the network's units"),
        ("multipliers", lambda values: -1 - values, "not of the network's units"),
        ("multipliers", lambda values: values + np.inf, "does not hold"),
        ("multipliers", lambda values: values + 1e30, "does not hold"),
        ("units", lambda units: 0 * units + units[0], "not of the network's units"),
        ("slopes", lambda slopes: 255 - slopes, "does not hold"),
        ("slopes", lambda slopes: slopes[:-1], "do not fit"),
        ("rivals", lambda rivals: rivals[:0], "does not hold"),
    ],
)
def test_an_edited_certificate_fails(split_proof, field, edit, message):
    claim, checker, proof = split_proof
    boxes = ProvedBoxes.unpacked(proof.boxes)
    (stored,) = boxes.certificates
    edited = boxes._replace(certificates=[stored._replace(**{field: edit(getattr(stored, field))})])
    assert message in checker.fault(claim, proof.tree, edited.packed())


def test_a_damaged_list_of_boxes_fails(split_proof):
    claim, checker, proof = split_proof
    assert "damaged" in checker.fault(claim, proof.tree, proof.boxes[:-40])
    assert "has no bound" in checker.fault(claim, proof.tree, proof.boxes[:0])


def test_every_sample_of_a_branch_lies_below_its_plane():
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(3, 2), layers.LeakyReLU(0.1), layers.MaxPooling2D(), layers.Flatten()]
    stack += [layers.Dense(8), layers.ReLU(0.3), layers.Dense(3)]
    program = support.program_of(keras.Sequential([keras.Input((7, 7, 1)), *stack]))
    prover, checker, space = Prover(program), Checker(program), cr.ThreatModel(0, 10, 0).space
    nodes, gains = prover.network.program.nodes, []

    @given(st.integers(0, 10**6), st.sampled_from([0, 6]))
    def check(seed, steps):
        rng = np.random.default_rng(seed)
        claim = Claim(rng.random((7, 7, 1), np.float32), 0, space, 0.1, 0.0)
        cell = CellBatch.around(np.array([[seed % 7, 0, 0.0]]), np.array([3, 0, 0]))
        deltas = rng.uniform(-1, 1, 48)
        warped = [support.scipy_warp(claim.image, [seed % 7 + 3 * delta, 0, 0]) for delta in deltas]
        noisy = (warped + 0.1 * rng.choice([-1, 1], (48, 7, 7, 1))).clip(0, 1)
        values = [np.float32(np.moveaxis(noisy, 0, -1))]
        for place, operation in prover.network.operations.items():
            values.append(operation(*(values[source] for source in nodes[place].sources)))
        # A ReLU's unit has its own number, and the value of the node before it.
        inputs = np.zeros((prover.network.first_units[-1], 48))
        for first, node in zip(prover.network.first_units, nodes, strict=False):
            if isinstance(node.step, Rectifier):
                inputs[first:][: np.prod(node.shape)] = values[node.sources[0]].reshape(-1, 48)
        found = Propagation(prover.network, prover.boxes(claim, cell).take([0]), Budget())
        lines = Substitution(found, len(nodes) - 1)
        functions = np.float32([[-1], [1], [0]]).repeat(48, 1)
        # Each sample gets a branch of its own, by the signs that it gives some open units.
        places = rng.random((len(lines.units), 48)).argsort(axis=0)[:12]
        signs = np.float32(np.where(inputs[lines.units[places], np.arange(48)] >= 0, 1, -1))
        splits = Splits(places, signs, np.float32(rng.random(signs.shape) * 0.1 * (not steps)))
        start = rng.integers(0, 256, (len(lines.units), 48), np.uint8)
        ours, slopes, multipliers = optimised(lines, functions, steps, start, splits)
        choices = Choices(lines.units, slopes / 255, *np.zeros((2, *slopes.shape)))
        choices.signs[places, np.arange(48)] = signs
        choices.multipliers[places, np.arange(48)] = multipliers
        given = CellInputs(claim, cell, None, 0, first_order=True)
        given = given.of(*given.open_windows(), slopes=True)
        checked = Lines(checker.network, given).above(
            checker.network.planes(given), (np.arange(3), np.float64(functions)), choices=choices
        )
        for centre, slope in (ours, checked):
            assert (values[-1][1] - values[-1][0] <= centre + slope * deltas).all()
        np.testing.assert_allclose(checked, ours, atol=2e-3)
        gains.append((lines.bound(functions) - ours)[0].mean() * bool(steps))

    check()
    assert max(gains) > 0.02


def test_a_branch_that_fails_hands_the_attack_a_break_that_no_gradient_leads_to():
    """The network is flat unless nearly all of 24 pixels lie at the right end of their noise."""
    signs, image = np.random.default_rng(0).choice([-1.0, 1.0], (24, 1)), np.full((1, 4, 6, 1), 0.5)
    needle = signs, -0.5 * signs.sum(axis=0) - 23 * 0.1
    network = dense((4, 6, 1), *needle, np.array([[0, 20.0]]), np.array([1, 0]))
    job = network, np.float32(image), [0], cr.ThreatModel(0.1)
    options = {"threats": ["linf"], "effort": 0.05, "input_range": 1}
    assert not len(cr.evaluate(*job, **options).witnesses["standard"].example)
    found = cr.evaluate(*job, certify=True, **options)
    assert (found.robust_accuracy["linf"], found.certified_accuracy["linf"]) == (0, 0)
    assert found.details["linf_stage"].tolist() == ["corner_of_failed_proof"]
    assert cr.verify(found, *job[:3])
    assert not len(found.proofs.attempts["linf"][0].noise)


def test_a_long_job_says_how_long_it_may_take(monkeypatch):
    said = []
    job = (support.digit_network(), *support.digits(count=2), cr.ThreatModel(0.001), ["linf"])
    monkeypatch.setattr("tf_crobust.evaluation.certification.announce", said.append)
    monkeypatch.setattr(Prover, "seconds_per_cell", lambda _: 0.001)
    cr.certify(*job, cells=1000)
    assert not said
    cr.certify(*job, cells=3_600_000)
    assert "60.0 min for one that spends all its 3,600,000 cells" in said[0]
