"""Proofs from end to end: closed forms, traps, refusals, storage and their second check."""

import functools
import json
import shutil
import threading
from concurrent.futures import CancelledError

import keras
import numpy as np
import pytest
from keras import layers

import tf_crobust as cr
from tests import support
from tests.processes import Verb
from tests.support import SHAPE, digit_network
from tf_crobust.data.arrays import as_unit
from tf_crobust.evaluation import certification
from tf_crobust.proofs.certificate import Method, ProvedBoxes
from tf_crobust.proofs.codes import LEAF
from tf_crobust.proofs.prover import search
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.prover.prover import Prover

THREAT = cr.ThreatModel(0.02, 4, 0.3)
TRAP = [7.3141, 0.4137, -0.6291]
EXAMPLES = [part[:12] for part in support.digits()]


def dense(shape, *weights):
    kernels = weights[::2]
    hidden = [layers.Dense(kernel.shape[1], "relu") for kernel in kernels[:-1]]
    network = keras.Sequential(
        [keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(kernels[-1].shape[1])]
    )
    network.set_weights(weights)
    return network


@pytest.mark.parametrize("classes", [1, 3])
def test_a_linear_model_is_proved_exactly_where_its_closed_form_holds(classes):
    rng = np.random.default_rng(0)
    kernel, images = rng.normal(size=(24, classes)), rng.random((60, 4, 2, 3), np.float32)
    both = kernel if classes > 1 else np.pad(kernel, [[0, 0], [1, 0]])
    flat = images.reshape(60, -1)
    labels = (flat @ both).argmax(axis=1)
    gaps = both[None] - both.T[labels][..., None]
    worst = np.where(
        gaps > 0, np.minimum(flat + 0.06, 1)[..., None], np.maximum(flat - 0.06, 0)[..., None]
    )
    holds = ((gaps * worst).sum(axis=1) < 0).sum(axis=1) == both.shape[1] - 1
    network = dense((4, 2, 3), kernel, np.zeros(classes))
    proofs = cr.certify(network, images, labels, cr.ThreatModel(0.06), ["linf"], input_range=1)
    assert 5 < holds.sum() < 55
    np.testing.assert_array_equal(proofs.proved["linf"], holds)


@pytest.mark.parametrize("scale", [1, 0.25])
def test_in_l2_a_linear_model_is_proved_exactly_where_its_closed_form_holds(scale):
    rng = np.random.default_rng(0)
    kernel, images = rng.normal(size=(24, 3)), np.float32(rng.uniform(0.3, 0.7, (60, 4, 2, 3)))
    logits = (images.reshape(60, -1) - 0.5) @ kernel
    labels = logits.argmax(axis=1)
    gaps = kernel[None] - kernel.T[labels][..., None]
    worst = logits - logits.max(axis=1, keepdims=True) + 0.08 * np.linalg.norm(gaps, axis=1)
    holds, network = (worst < 0).sum(axis=1) == 2, dense((4, 2, 3), kernel * scale, np.zeros(3))
    threat, flags = cr.ThreatModel(0.08, norm="l2"), {"input_mean": 0.5, "input_std": scale}
    found = cr.evaluate(
        network, images, labels, threat, ["none"], threats=["l2"], certify=True, **flags
    )
    assert 5 < holds.sum() < 55
    np.testing.assert_array_equal(found.proofs.proved["l2"], holds)
    assert cr.verify(found, network, images, labels)


def trapped(bias, *more_layers):
    """An image, and a network that watches how near three pixels are to one odd transform's."""
    rows, columns = np.indices((9, 9)) / 8
    image = np.float32(np.dstack([rows, columns, rows * columns]))
    watched = [3 * 21, 3 * 21 + 1, 3 * 59 + 1]
    values, picks = support.scipy_warp(image, TRAP).ravel()[watched], np.eye(243)[:, watched]
    distance = np.hstack([picks, -picks]), np.hstack([-values, values])
    head = np.tile([0, -500.0], (6, 1)), np.array([0, bias])
    return image, dense((9, 9, 3), *distance, *head, *more_layers)


@pytest.mark.parametrize("errs", [True, False])
def test_a_network_that_errs_only_in_a_tiny_region_is_never_proved(errs):
    (image, network), threat = trapped(1 if errs else -20), cr.ThreatModel(0, 10, 1)
    wrong = [np.argmax(network(support.scipy_warp(image, t)[None])) for t in (TRAP, [7, 0.4, -0.6])]
    assert wrong == [errs, 0]
    found = cr.evaluate(network, image[None], [0], threat, ["rt"], threats=["rt"], certify=True)
    assert found.accuracy["rt"] == 1
    assert found.certified_accuracy["rt"] == (not errs)


@pytest.mark.parametrize(
    ("name", "epsilon", "stage"),
    [("rt", 0, "warp_at_failed_proof"), ("composition", 0.0002, "noise_at_failed_proof")],
)
def test_a_failed_proof_leads_the_attack_to_a_tiny_region(name, epsilon, stage, tmp_path):
    """A further ReLU leaves no slope towards the region, as in a network trained on bounds."""
    image, network = trapped(1, np.eye(2), np.array([0.5, 0]))
    threat = cr.ThreatModel(epsilon, 10, 1)
    job = functools.partial(cr.evaluate, network, image[None], [0], threat, threats=[name])
    assert not len(job(effort=0.05).witnesses["standard"].example)
    found = job(effort=0.05, certify=True)
    assert found.robust_accuracy[name] == 0
    assert found.details[f"{name}_stage"].tolist() == [stage]
    witness = found.witnesses["standard"]
    warped = support.scipy_warp(image, witness.transform[0])
    assert abs(witness.image[0] - warped).max() <= epsilon + 1e-5
    assert np.argmax(network(witness.image)) == 1
    found.save(tmp_path)
    assert np.array_equal(cr.Results.load(tmp_path).proofs.transforms[name], witness.transform)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("proofs")
    digit_network().save(root / "digits.keras")
    np.savez(root / "digits.npz", x_test=EXAMPLES[0], y_test=EXAMPLES[1])
    flags = [
        f"--model={root / 'digits.keras'}",
        f"--dataset={root / 'digits.npz'}",
        "--effort=0.05",
    ]
    flags += ["--epsilon=0.02", "--max_rotation=4", "--max_translation=0.3", "--cells=3000"]
    code, output = Verb("evaluate", *flags, "--certify", f"--output_dir={root / 'out'}").finish()
    assert code == 0, output
    assert "Proved" in output
    return root / "out"


def test_proofs_stand_below_attacks_in_the_files_and_on_the_page(folder):
    record, found = json.loads((folder / "results.json").read_text()), cr.Results.load(folder)
    assert list(record["certified_accuracy"]) == list(record["robust_accuracy"])
    for threat, figure in record["certified_accuracy"].items():
        assert 0 < figure <= record["robust_accuracy"][threat]
        assert figure == found.verdicts[f"certified_{threat}"].mean()
    assert max(sum(found.proofs.cells.values())) <= 3000
    assert "Unknown: out of cells" in (folder / "report.html").read_text(encoding="utf-8")
    assert "Proved composition" in cr.compare([folder], folder.parent / "page")
    checked = cr.verify(folder)
    assert (checked.problems, checked.proofs) == (
        [],
        sum(len(np.flatnonzero(found.proofs.proved[t])) for t in found.proofs.attempts),
    )


def test_warps_are_proved_on_their_own_where_the_composition_is_not(tmp_path):
    network, threat = digit_network(), cr.ThreatModel(0.5, 4, 0.3)
    proofs = cr.certify(network, *EXAMPLES, threat, cells=3000, output_dir=tmp_path)
    assert proofs.proved["rt"].any()
    assert not proofs.proved["composition"].any()
    assert cr.verify(tmp_path, network, *EXAMPLES)
    found = cr.Results.load(tmp_path)
    attempts = found.proofs.attempts["rt"]
    first = proofs.proved["rt"].argmax()
    attempts[first] = attempts[first]._replace(tree=attempts[first].tree[:0])
    found.save(tmp_path)
    assert "do not cover" in cr.verify(tmp_path, network, *EXAMPLES).problems[0]


@pytest.mark.slow
def test_attacks_pass_over_proved_examples_unless_asked_and_break_none(folder):
    spared = cr.Results.load(folder)
    options = {"certify": True, "cells": 3000, "effort": 0.2, "attack_proved": True}
    attacked = cr.evaluate(digit_network(), *EXAMPLES, THREAT, **options)
    assert attacked.certified_accuracy == spared.certified_accuracy
    correct = spared.verdicts["clean"].sum()
    for stage, threat in (("coarse_scan", "composition"), ("race", "linf")):
        counts = [
            sum(s["attacked"] for s in r.stages if s["name"] == stage) for r in (spared, attacked)
        ]
        assert counts == [correct - spared.verdicts[f"certified_{threat}"].sum(), correct]


def drop_a_cell(tree):
    return tree[:-1]


def merge_all_cells(tree):
    return np.array([LEAF], np.uint8)


def merge_the_last_level(tree):
    levels, count = [], 1
    while count:
        levels.append(tree[sum(map(len, levels)) :][:count])
        count = 2 * np.sum(levels[-1] != LEAF)
    return np.concatenate([*levels[:-4], np.full_like(levels[-4], LEAF)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop_a_cell, "do not cover"),
        (lambda tree: np.append(tree, tree[-1]), "lie nowhere"),
        (merge_all_cells, "does not hold"),
        (merge_the_last_level, "does not hold"),
    ],
)
def test_an_edited_proof_fails(folder, tmp_path, edit, message):
    found = cr.Results.load(shutil.copytree(folder, tmp_path / "copy"))
    attempts = found.proofs.attempts["composition"]
    largest = np.argmax([len(attempt.tree) for attempt in attempts])
    tree, boxes = edit(attempts[largest].tree), attempts[largest].boxes
    if message == "does not hold":
        leaves = np.flatnonzero(tree == LEAF)
        methods = np.full(len(leaves), Method.LEANING_LINES)
        boxes = ProvedBoxes(leaves, np.zeros((len(leaves), 2)), methods, []).packed()
    attempts[largest] = attempts[largest]._replace(tree=tree, boxes=boxes)
    found.save(tmp_path / "copy")
    assert message in cr.verify(tmp_path / "copy").problems[0]


def test_a_proved_figure_without_proofs_fails(folder, tmp_path):
    found = cr.Results.load(folder)
    found.certified_accuracy["composition"] = found.robust_accuracy["composition"] + 1 / 12
    found.save(tmp_path / "copy")
    assert cr.verify(tmp_path / "copy").problems[0].startswith("certified_composition")


def test_the_leaves_of_a_proof_hold_each_transform_once(folder):
    tree = max((a.tree for a in cr.Results.load(folder).proofs.attempts["composition"]), key=len)
    points = np.random.default_rng(0).uniform(-1, 1, (300, 1, 3)) * THREAT.space.high
    leaves = support.leaves_of(tree, THREAT.space.ends)
    counts = sum((abs(points - c.centres) < c.radii).all(2).sum(1) for c in leaves)
    assert (counts == 1).all()


@pytest.mark.slow
def test_a_stopped_search_resumes_and_a_small_budget_proves_less(folder, tmp_path, monkeypatch):
    network, whole = digit_network(), cr.Results.load(folder)
    calls, real, correct = [], certification.prove_example, whole.verdicts["clean"]

    def stopped_at_the_fourth(prover, claims, *rest):
        if np.allclose(claims["rt"].image, as_unit(EXAMPLES[0][correct][3])):
            raise KeyboardInterrupt
        return real(prover, claims, *rest)

    monkeypatch.setattr(certification, "prove_example", stopped_at_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        cr.certify(network, *EXAMPLES, THREAT, cells=3000, output_dir=tmp_path)
    monkeypatch.setattr(certification, "prove_example", lambda *a: calls.append(a) or real(*a))
    proofs = cr.certify(network, *EXAMPLES, THREAT, cells=3000, output_dir=tmp_path)
    assert len(calls) == correct.sum() - 3
    np.testing.assert_equal(proofs.as_arrays(), whole.proofs.as_arrays())
    assert cr.verify(tmp_path, network, *EXAMPLES)
    starved = cr.certify(network, *EXAMPLES, THREAT, ["composition"], cells=2)
    assert set(starved.outcomes["composition"]) <= {ProofStatus.NOT_TRIED, ProofStatus.OUT_OF_CELLS}


def test_an_interrupt_cancels_the_search_that_runs_beside_it(monkeypatch):
    second_began, ends, real = threading.Event(), [], search.prove

    def prove(prover, claim, budget, stop):
        if np.allclose(claim.image, as_unit(images[0])):
            second_began.wait(60)
            raise KeyboardInterrupt
        second_began.set()
        stop.wait(60)
        with pytest.raises(CancelledError):
            real(prover, claim, budget, stop)
        ends.append("cancelled")
        raise CancelledError

    network, images = digit_network(), EXAMPLES[0][:2]
    labels = np.argmax(network(as_unit(images)), axis=1)
    monkeypatch.setattr("tf_crobust.proofs.certification.prove", prove)
    monkeypatch.setattr("tf_crobust.proofs.certification.proofs_at_once", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        cr.certify(network, images, labels, THREAT, ["rt"])
    assert ends == ["cancelled"]


def test_a_proof_that_an_attack_refutes_is_never_reported(monkeypatch):
    monkeypatch.setattr(Prover, "by_intervals", lambda *_: -np.ones(1))
    with pytest.raises(RuntimeError, match="both proved and broken"):
        support.evaluate(digit_network(), threats=["linf"], certify=True, attack_proved=True)


def test_the_input_flags_apply_to_proofs():
    scaled = digit_network([layers.Rescaling(0.3, 0.1)], [layers.Softmax()])
    proofs = [
        cr.certify(network, *support.digits(), cr.ThreatModel(0.05), ["linf"], **flags).proved[
            "linf"
        ]
        for network, flags in [
            (digit_network(), {}),
            (scaled, {"input_mean": 0.1, "input_std": 0.3}),
        ]
    ]
    assert 0 < proofs[0].sum() < support.evaluate().verdicts["clean"].sum()
    np.testing.assert_array_equal(*proofs)


def relu(values):
    return abs(values)


def always_training():
    images = keras.Input(SHAPE)
    return keras.Model(
        images, digit_network()(layers.Dropout(0.1, name="mc")(images, training=True))
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda images: digit_network()(images).numpy(), "cannot trace it"),
        (lambda: digit_network([layers.Activation("tanh", name="squash")]), r"squash.*\(Tanh\)"),
        (lambda: digit_network([layers.Activation(relu)]), r"\(Abs\) has no rule"),
        (lambda: digit_network([layers.ReLU(threshold=0.1)]), "Greater"),
        (lambda: digit_network(after=[layers.Activation("sigmoid")] * 2), "follows a sigmoid"),
        (lambda: lambda images: support.digit_logits(images * images), "second operand"),
        (always_training, "keeps state|Random"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name_before_any_work(make, message, tmp_path):
    with pytest.raises(cr.UserError, match=f"({message}).*leave out --certify"):
        cr.certify(make(), *EXAMPLES, THREAT, output_dir=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_saved_model_gets_the_proofs_of_its_run(finished_run):
    job = *EXAMPLES, cr.ThreatModel(0.005, 2, 0.1), ["linf", "composition"], 1000
    saved, run = (cr.certify(path, *job) for path in (finished_run / "saved_model", finished_run))
    assert saved.proved["composition"].any()
    np.testing.assert_equal(saved.as_arrays(), run.as_arrays())


def test_a_curve_starts_from_the_break_that_a_failed_proof_found():
    image, network = trapped(1, np.eye(2), np.array([0.5, 0]))
    threat, curves = cr.ThreatModel(0.0002, 10, 1), ["rotation"]
    options = {"threats": ["rt"], "curves": curves, "effort": 0.05, "certify": True}
    found = cr.evaluate(network, image[None], [0], threat, **options)
    assert 5 < found.curves["rotation"]["median"] <= 7.5
    assert cr.verify(found, network, image[None], [0])


@pytest.mark.parametrize("slack", [{}, {"slack": np.uint8(1)}])
def test_new_proofs_cannot_claim_the_smaller_slack_of_earlier_releases(folder, tmp_path, slack):
    path = shutil.copytree(folder, tmp_path / "copy") / "proofs.npz"
    np.savez(path, **{name: a for name, a in np.load(path).items() if name != "slack"}, **slack)
    assert "slack must be 2" in cr.verify(tmp_path / "copy").problems[0]
