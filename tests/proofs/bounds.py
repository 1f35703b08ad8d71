"""Bound one cell by each method, with the prover and with the checker."""

import numpy as np

from tf_crobust.proofs.certificate import Method
from tf_crobust.proofs.checker.certificates import worst_margins
from tf_crobust.proofs.checker.inputs import CellInputs
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.network import Propagation
from tf_crobust.proofs.prover.refinement import Refinement
from tf_crobust.proofs.prover.substitution import Substitution, highest


def by_each_method(prover, checker, claim, cell, steps=0):
    """[2, methods]: the prover's bound and the checker's. Neither stops once it is below zero."""
    boxes, budget, found = prover.boxes(claim, cell), Budget(), np.zeros((2, len(Method)))
    margin = claim.whole_shifts if prover.program.window else 0
    inputs = CellInputs(claim, cell, prover.program.window, margin, first_order=True)
    windows = inputs.open_windows()
    assert {*map(tuple, windows[1])} <= {*map(tuple, boxes.offsets)}
    # With this lead every rival is open, and so gets its pass back.
    open_claim, rivals = claim._replace(lead=1e3), claim.rivals_among(prover.program.num_classes)
    functions = np.float32(np.eye(len(rivals)) - np.eye(len(rivals))[:, [claim.label]])[:, rivals]
    found[0, 0] = prover.by_intervals(claim, boxes, boxes.every, budget).max()
    for method in (Method.FLAT_LINES, Method.LEANING_LINES):
        each = [open_claim._replace(rivals=(rival,)) for rival in np.flatnonzero(rivals)]
        bounds = [prover.by_lines(one, boxes, boxes.every, budget, method).margins for one in each]
        found[0, method] = np.max(bounds) - 1e3
    for method in list(Method)[:-1]:
        given = inputs.of(*windows, slopes=method != Method.INTERVALS)
        found[1, method] = worst_margins(checker.network, claim, given, method, -np.inf).max()
    if prover.program.window:
        return found[:, :-1]
    planes = Propagation(prover.network, boxes.take([0]), budget, refined := Refinement(steps))
    lines = highest(Substitution(planes, len(planes.planes) - 1).bound(functions))
    found[0, -1] = np.minimum(lines, planes.margins(claim.label)[rivals, 0]).max()
    stored = Method.REFINED, -np.inf, refined.certificate
    found[1, -1] = worst_margins(checker.network, claim, given, *stored).max()
    return found
