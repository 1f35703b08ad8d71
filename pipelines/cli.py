"""`crobust VERB`."""

import importlib
import sys

from tf_crobust import __version__

VERBS = {
    "demo": "train, attack and prove small models, in about two minutes",
    "train": "train a defence, or resume its run",
    "export": "write a SavedModel from a run's latest checkpoint",
    "evaluate": "attack or prove a model, and report its robust accuracy",
    "verify": "check an evaluation's witnesses and proofs again",
    "check": "pass or fail results against thresholds and a baseline",
    "tune": "search for β with keras-tuner",
    "study": "train and attack a grid of defences, for the paper's table and figures",
    "report": "compare result folders on one page",
    "selftest": "check a new machine's GPU against its CPU",
    "theory": "test the paper's theorem on linear classifiers",
}


def main() -> None:
    """Hands the command line to its verb."""
    verb = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if verb in VERBS:
        sys.argv[:2] = [f"crobust {verb}"]
        importlib.import_module(f"{__package__}.{verb}").run()
    elif verb == "--version":
        print(__version__)
    elif verb in ("-h", "--help", "help"):
        print("usage: crobust VERB [flags]; `crobust VERB --help` lists a verb's flags\n")
        for name, purpose in VERBS.items():
            print(f"  {name:<10}{purpose}")
    else:
        print(f"Error: {verb!r} is no verb; choose from {', '.join(VERBS)}.", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
