"""Pixels and units stay between their planes, at each sample's own place in its cell."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_crobust as cr
from tests import support
from tests.proofs.test_proofs import dense
from tests.proofs.test_soundness import BUILDERS, RT, built, plain, residual
from tests.test_camera import FILLS, SEEDS, SMOOTH
from tf_crobust import warp
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.checker.inputs import CellInputs
from tf_crobust.proofs.checker.pixels import cell_bounds
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.prover import pixels
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.network import Propagation
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.refinement import Refinement
from tf_crobust.proofs.prover.search import prove

SPACE = SMOOTH.space
NAMES = tuple(SPACE.names[axis] for axis in Claim(None, 0, SPACE, 0, 0).sloped_axes)


def both_planes(image, cell, fill):
    """The prover's and the checker's, each as a centre, slopes by name and a radius."""
    with support.eagerly():
        given = map(tf.constant, (image[None], *np.float32(cell)))
        _, ours = pixels.ranges_and_planes(*given, fill, 4, SPACE.families, 0, NAMES)
    ours = ours.centre.numpy(), {n: s.numpy() for n, s in ours.slopes.items()}, ours.radius.numpy()
    return ours, cell_bounds(image, *np.float64(cell), fill, SPACE, 0, NAMES)[1]


@given(SEEDS, FILLS, st.sampled_from([0.002, 0.03, 0.3]))
def test_every_transform_of_every_family_lies_within_the_planes_of_its_cell(seed, fill, size):
    rng, threat = np.random.default_rng(seed), dataclasses.replace(SMOOTH, fill=fill)
    image = np.float32(rng.random((5, 7, 3)).round(seed % 2 * 3))
    radii = size * rng.random(16) * SPACE.radius * (rng.random(16) < (0.2, 0.5, 1)[seed % 3])
    radii[SPACE.is_geometric] /= 10
    centre = SPACE.at(rng.uniform(-0.7, 0.7, 16))
    # Unturned and at whole shifts, every read crosses the lines between pixels.
    centre[SPACE.is_geometric] = (
        rng.integers(-2, 3, 5) * [0, 1, 1, 0, 0] if seed % 5 < 2 else centre[SPACE.is_geometric]
    )
    cell, deltas = np.float32([[centre], [radii]]), rng.uniform(-2, 2, (24, 16)).clip(-1, 1)
    planes = both_planes(image, cell, fill)
    for delta in deltas:
        warped = reference_warp(image, cell[0, 0] + np.float64(cell[1, 0]) * delta, threat)
        for middle, slopes, radius in planes:
            line = middle + sum(slopes[name] * delta[SPACE.names.index(name)] for name in NAMES)
            assert (abs(warped - line) <= radius + 1e-9).all()
    if pixels.window_for(radii, image.shape, SPACE, fill) <= 4:
        ours, checked = (
            [middle, *map(slopes.get, NAMES), radius] for middle, slopes, radius in planes
        )
        assert abs(np.subtract(ours, checked)).mean(axis=(1, 2, 3, 4)).max() < 2e-3


@pytest.mark.parametrize("name", NAMES)
def test_what_a_plane_leaves_falls_faster_than_the_width_of_its_cell(name):
    rng, axis = np.random.default_rng(0), np.eye(16)[SPACE.names.index(name)]
    image, centre = np.float32(rng.uniform(0.3, 0.6, (9, 9, 3))), SPACE.at(rng.uniform(0, 0.1, 16))
    radii = axis * 0.2 / SPACE.pixels_per_unit(image.shape)
    points, cells = (
        both_planes(image, np.array([[centre], [r]]), "reflect") for r in (0 * radii, radii / 40)
    )
    for (*_, slack), (_, slopes, radius) in zip(points, cells, strict=True):
        assert (radius - slack).mean() < 0.15 * abs(slopes[name]).mean()


@pytest.mark.parametrize("builder", [plain, residual])
def test_every_unit_lies_between_its_planes(builder):
    network, shape, rng = built(builder), BUILDERS[builder], np.random.default_rng(1)
    for weight in network.weights:
        drawn = rng.normal(0, 0.4, weight.shape)
        weight.assign(np.float32(abs(drawn) + 0.1 if "variance" in weight.name else drawn))
    program = support.program_of(network)
    prover, checker = Prover(program), Checker(program)

    @given(SEEDS, st.sampled_from([0, 0.02]), st.sampled_from([0.02, 0.2]))
    def check(seed, epsilon, size):
        rng = np.random.default_rng(seed)
        claim = Claim(np.float32(rng.random(shape).round(seed % 2 * 3)), 0, RT, epsilon, 0.0)
        cell = CellBatch.around(
            rng.uniform(-1, 1, (1, 3)) * [30, 2, 2] * (seed % 3 > 0), size * np.array([5, 1, 1])
        )
        deltas = rng.uniform(-2, 2, (40, 3)).clip(-1, 1)
        warped = [
            support.scipy_warp(claim.image, row) for row in cell.centres + cell.radii * deltas
        ]
        noisy = (warped + epsilon * rng.choice([-1, 1], (40, *shape))).clip(0, 1)
        values = [np.float32(np.moveaxis(noisy, 0, -1))]
        for place, operation in prover.network.operations.items():
            values.append(
                operation(*(values[i] for i in prover.network.program.nodes[place].sources))
            )
        ours = Propagation(
            prover.network, prover.boxes(claim, cell).take([0]), Budget(), Refinement(seed % 2)
        )
        inputs = CellInputs(claim, cell, None, 0, first_order=True)
        checked = checker.network.planes(inputs.of(*inputs.open_windows(), slopes=True))
        for value, first, second in zip(values, ours.planes, checked, strict=True):
            for planes, rounding in ((first.ends, 0), (second, 1e-12)):
                low, high = np.column_stack([np.ones(40), deltas]) @ planes.reshape(2, 4, -1)
                units = value.reshape(-1, 40).T
                assert np.maximum(low - units, units - high).max() <= rounding

    check()


def test_a_cell_is_halved_along_the_parameter_that_its_bound_blames():
    """The image is the same in every row, so a shift down changes nothing."""
    rng, space = np.random.default_rng(0), cr.ThreatModel(0, 0, 0.25).space
    sizes = [(32, 64), (64, 64), (64, 64), (64, 2)]
    weights = [part for size in sizes for part in (rng.normal(size=size), np.zeros(size[1]))]
    network = dense((4, 8, 1), *weights)
    image = np.float32(rng.random(8))[None, :, None].repeat(4, axis=0)
    claim = Claim(image, 0, space, 0, "edge")
    shifted = warp.warp(image[None].repeat(21, 0), space.lattice([1, 21, 1]), "edge")
    claim = claim._replace(lead=-1 - float(np.diff(network(shifted)).max()))
    proof = prove(Prover(support.program_of(network)), claim, 20_000)
    assert proof.outcome == ProofStatus.PROVED
    leaves = support.leaves_of(proof.tree, space.ends)
    across, down = np.concatenate([cells.radii for cells in leaves]).mean(axis=0)[1:3]
    assert 3 * across <= down
