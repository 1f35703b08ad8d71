"""Zoom, rotation and exposure: proofs of CGT's published network."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import tf_crobust as cr
from benchmarks.cgt_rotation import cgt_network
from benchmarks.record import RESULTS, Record

CGT_THREAT = cr.ThreatModel(0, 5, 0, max_zoom=0.05, max_contrast=0.05, max_brightness=0.01)
EXAMPLES = 500


def cgt(weights: str, mnist: str, folder: Path) -> dict[str, Any]:
    network = cgt_network(weights)
    examples = cr.data.open_source(cr.DataConfig(mnist), "test").first("test", EXAMPLES)
    options = {"threats": ["rt"], "certify": True, "attack_proved": True, "output_dir": folder}
    found, began = cr.evaluate(network, *examples, CGT_THREAT, **options), time.monotonic()
    checked = cr.verify(folder, network, *examples)
    return {
        "clean": found.accuracy["clean"],
        **found.searched,
        "attack_version": found.attack_version,
        "seconds": found.seconds,
        "proved": found.certified["rt"],
        "proving": found.proving,
        "verified": {"holds": bool(checked), "seconds": round(time.monotonic() - began, 1)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True, help="CGT's network for zoom and exposure")
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--work_dir", default="runs/families", type=Path)
    parser.add_argument("--output", default=RESULTS / "families.json")
    args = parser.parse_args()
    record, folder = Record(args.output), args.work_dir
    record.measure("cgt", functools.partial(cgt, args.weights, args.mnist, folder / "cgt"))


if __name__ == "__main__":
    main()
