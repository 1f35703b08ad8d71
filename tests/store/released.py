"""The jobs whose folders `released-0.1.0.tar.xz` holds, as that release wrote them.

To keep the folders of another release, run this file as it is in that release.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tf_crobust as cr
from tests import support
from tf_crobust.attacks.pool import Pool
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.tuning.hypermodel import BetaHyperModel

RUN = support.train_config("digits.npz", defense="linf")
ATTACKS = cr.AttackConfig(["pgd", "rt", "standard"], effort=0.05, curves=["epsilon"])
SEARCH = cr.TuneConfig("grid", 2, "composition", 1, 4, num_examples=8, effort=0.05)
STUDY = cr.StudyConfig(("linf",), (1.0,), num_examples=4, effort=0.05, stability_examples=2)


def evaluate(model, folder):
    data = {"dataset": "digits.npz"}
    budgets = vars(support.THREAT)
    return cr.evaluate_dataset(model, data, budgets, ATTACKS, num_examples=12, output_dir=folder)


@contextlib.contextmanager
def stopped_at(owner, method, call):
    real, calls = getattr(owner, method), iter(range(call - 1))

    def counted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, method, counted), contextlib.suppress(KeyboardInterrupt):
        yield


def write_all():
    support.save_digits("digits.npz")
    cr.train(RUN, "run")
    plan = make_plan(RUN)
    run_plan(plan, plan.build_model(), "stopped_run", stop_epoch=1)
    evaluate("run", "results")
    evaluate("run/model.keras", "keras_results")
    with stopped_at(Pool, "_count", 20):
        evaluate("run", "stopped_results")
    cr.tune(RUN, SEARCH, "search")
    with stopped_at(BetaHyperModel, "build", 2):
        cr.tune(RUN, SEARCH, "stopped_search")
    cr.run_study(RUN, STUDY, "study")


if __name__ == "__main__":
    archive = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_all()
        for record in Path().rglob("*.json"):
            record.write_text(record.read_text().replace(f"{scratch}/", ""))
        for page in Path().rglob("*.html"):
            page.write_text(page.read_text().replace(f"{scratch}/", ""))
        shutil.make_archive(archive, "xztar", owner="nobody", group="nogroup")
