"""The jobs whose folders the `released-*.tar.xz` archives hold, as those releases wrote them.

To keep the folders of another release, run this file in that release: it takes the archive's name.
0.1.0 has no proofs or attack objects. 0.2.0 also has `v3_results`, measured with `standard_v3`, and
`retired_results`, with `AAA(set_size=6)` and `Joint(from_grey=True)`; both used `SMALL`.
The folders of `write_own_model` begin with 0.4.0.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import pandas as pd
from PIL import Image

import tf_crobust as cr
from tests import support
from tf_crobust.attacks.aaa import AAA
from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.store import records
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.tuning.hypermodel import BetaHyperModel

RUN = support.train_config("digits.npz", defense="linf")
HARDENING = support.train_config(
    "photos", defense="linf", network=None, init_from="team.keras", validation_examples=20
)
ATTACKS = cr.AttackConfig(["pgd", "rt", "standard"], effort=0.05, curves=["epsilon"])
PROVING = cr.AttackConfig(effort=0.05, certify=True, cells=20_000)
OBJECTS = cr.AttackConfig([AAA()], effort=0.05)
# Small enough that some examples are proved under composition, and others under RT alone.
SMALL = cr.ThreatModel(0.01, 4, 0.2)
SEARCH = cr.TuneConfig("grid", 2, "composition", 1, 4, num_examples=8, effort=0.05)
STUDY = cr.StudyConfig(("linf",), (1.0,), num_examples=4, effort=0.05, stability_examples=2)


def evaluate(model, folder, attacks=ATTACKS, threat=support.THREAT):
    data, budgets = {"dataset": "digits.npz"}, records.plain(threat)
    return cr.evaluate_dataset(model, data, budgets, attacks, num_examples=12, output_dir=folder)


@contextlib.contextmanager
def stopped_at(owner, method, call):
    real, calls = getattr(owner, method), iter(range(call - 1))

    def counted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, method, counted), contextlib.suppress(KeyboardInterrupt):
        yield


def write_own_model():
    """A user's model, hardened on a folder that is not split, and measured on that and Parquet."""
    images, labels = support.digits("train", 120)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"photos/{label}/{number}.png")
    paths = sorted(Path("photos").rglob("*.png"))
    rows = [{"image": path.read_bytes(), "label": path.parent.name} for path in paths]
    pd.DataFrame(rows).to_parquet("photos.parquet")
    support.digit_network([keras.layers.Rescaling(1 / 255)]).save("team.keras")
    cr.train(HARDENING, "hardened")
    plan = make_plan(HARDENING)
    run_plan(plan, plan.build_model(), "stopped_hardening", stop_epoch=1)
    for folder, dataset in (("folder_results", "photos"), ("parquet_results", "photos.parquet")):
        given = {"dataset": dataset}, records.plain(support.THREAT), cr.AttackConfig(["pgd"])
        cr.evaluate_dataset("hardened/drop_in.keras", *given, num_examples=30, output_dir=folder)


def write_all():
    support.save_digits("digits.npz")
    cr.train(RUN, "run")
    plan = make_plan(RUN)
    run_plan(plan, plan.build_model(), "stopped_run", stop_epoch=1)
    evaluate("run", "results")
    evaluate("run/model.keras", "keras_results")
    evaluate("run", "proved_results", PROVING, SMALL)
    evaluate("run", "object_results", OBJECTS)
    with stopped_at(Pool, "_count", 20):
        evaluate("run", "stopped_results")
    cr.tune(RUN, SEARCH, "search")
    with stopped_at(BetaHyperModel, "build", 2):
        cr.tune(RUN, SEARCH, "stopped_search")
    cr.run_study(RUN, STUDY, "study")
    write_own_model()


if __name__ == "__main__":
    archive = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_all()
        for record in Path().rglob("*.json"):
            record.write_text(record.read_text().replace(f"{scratch}/", ""))
        for page in Path().rglob("*.html"):
            page.write_text(page.read_text().replace(f"{scratch}/", ""))
        shutil.make_archive(archive, "xztar", owner="nobody", group="nogroup")
