"""Pass or fail an evaluation's results. Exits with 0 if they pass, and with 3 if not."""

import json
import sys

from tf_crobust.errors import UserError

from . import program, shared_flags

_DOES_NOT_PASS = 3
FLAGS = shared_flags.Flags()
FLAGS.define("results_dir", str, None, "The --output_dir of an evaluation.")
FLAGS.define_repeated(
    "at_least", "The least fraction of each, as in composition:0.4,clean@defect:0.98."
)
FLAGS.define("baseline", str, None, "Earlier results; no figure may be clearly below theirs.")
FLAGS.define_repeated("compared", "The figures to hold against the baseline; all if unset.")
FLAGS.define("json", bool, False, "Print the verdict as JSON.")


def _items(flag: str) -> list[str]:
    return [item.strip() for value in FLAGS[flag].value or () for item in value.split(",")]


def _thresholds() -> dict[str, float]:
    thresholds: dict[str, float] = {}
    for item in _items("at_least"):
        name, _, text = (part.strip() for part in item.rpartition(":"))
        if name in thresholds:
            raise UserError(f"--at_least names {name} twice.")
        try:
            thresholds[name] = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
        except ValueError:
            raise UserError(
                f"--at_least takes NAME:FRACTION, such as composition:0.4; got {item!r}."
            ) from None
    return thresholds


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        FLAGS.require("results_dir")
        thresholds = _thresholds()
    with program.running(FLAGS):
        from tf_crobust.results.gate import check

        verdict = check(FLAGS.results_dir, thresholds, FLAGS.baseline, _items("compared"))
        print(json.dumps(verdict.record(), indent=1) if FLAGS.json else verdict)
    if not verdict:
        sys.exit(_DOES_NOT_PASS)


if __name__ == "__main__":
    run()
