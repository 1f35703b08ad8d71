"""Upgrade the records of earlier releases, and say which older rules apply to them."""

import dataclasses
import json
import os
import re
from typing import Any

import numpy as np

from tf_crobust import config
from tf_crobust.findings import Finding, note
from tf_crobust.store import files

Record = dict[str, Any]

# Settings that AAA and Joint no longer have, at the values that match what they do today.
# They stay in a record that is read, because its search fingerprint covers them.
RETIRED_SETTINGS: Record = {"set_size": None, "from_grey": False}

_RESULTS = r"results\.json|(verdicts|exhibits|stability|proofs|witnesses/\w+)\.npz|report\.html"
# In a folder that has no ledger, each job's record marks the files of these names as ours.
FILES_OF_RECORD = {
    "config.json": r"config\.json|model\.keras|history\.csv|checkpoints/step-\d{9}\.npz"
    r"|tensorboard/events\.out\.tfevents\.0\.crobust",
    "assets.extra/config.json": r"(saved_model|fingerprint)\.pb|assets\.extra/config\.json"
    r"|variables/variables\.(index|data-\d+-of-\d+)",
    "results.json": _RESULTS,
    "progress/job.json": rf"{_RESULTS}|progress/(job\.json|[\w.]+/\d{{6}}\.npz)",
    "search.json": r"(search|winner|proposals)\.json|trials\.(csv|png)"
    r"|trials/beta-[^/]+/epoch-\d+\.json",
    "report.json": r"report\.(json|html)|table\.(csv|md|tex)|figure[123]\.png",
    "theory.json": r"theory\.(json|csv|png)",
}
# Shipped models that were since replaced, by the fingerprint that results know them by.
EARLIER_MODELS: dict[str | None, str] = {
    "weights:776439b86c1aea8252452860a0d1f057": "earlier/mnist_certified",
    "weights:5952ac146112b41b35287582b4da8b27": "earlier/mnist_certified_small_noise",
}


def is_our_record(path: files.PathLike) -> bool:
    """Whether a file that no ledger lists has the form of a job's record."""
    try:
        record = json.loads(files.read_bytes(path))
    except ValueError:
        return False
    is_versioned = isinstance(record, dict) and isinstance(record.get("format"), int)
    return is_versioned and ("settings" in record or len(record) == 1)


def has_demo_page(folder: files.PathLike) -> bool:
    """Whether a demo without a ledger wrote the folder's page, which then names its model."""
    page, results = files.join(folder, "report.html"), "natural/results/results.json"
    if not (files.exists(page) and is_our_record(files.join(folder, results))):
        return False
    fingerprints = files.read_json(files.join(folder, results)).get("fingerprints", {})
    return f"Model {fingerprints.get('model_fingerprint')};".encode() in files.read_bytes(page)


def as_asked_today(settings: Record) -> Record:
    """Stored settings with today's names of attacks. `standard_v3` stored `standard`'s sets."""
    names = ["standard" if name == "standard_v3" else name for name in settings["attacks"]]
    return settings | {"attacks": names}


def search_fingerprint(settings: Record, attack_version: int) -> str | None:
    """Up to version 6 of the attacks, it covered fewer settings. None for a later version."""
    budgets = ("epsilon", "max_rotation", "max_translation", "fill")
    threat = [settings["threat"][name] for name in budgets]
    threat += [norm for norm in [settings["threat"]["norm"]] if norm != "linf"]
    threat += sorted(
        item for item in settings["threat"].items() if item[0] not in (*budgets, "norm")
    )
    effort = [settings[name] for name in ("attacks", "threats", "effort", "pgd_steps")]
    effort += [settings[name] for name in ("own_attacks", "pixel_levels") if settings[name]]
    digest = files.fingerprint(json.dumps([threat, effort, attack_version]))
    return digest if attack_version <= 6 else None


def curves_of_version(attack_version: int) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The percentages at which a curve then had a set of witnesses, and the curves it lacked."""
    percents = (0, 25, 50, 75) if attack_version <= 5 else ()
    return percents, ("epsilon_composition",) if attack_version < 4 else ()


def earlier_settings(folder: files.PathLike) -> Record:
    """Those of a job that a release up to 0.4 began there, whose recipes filled in other values."""
    for path in (files.join(folder, name) for name in ("config.json", "search.json", "study.json")):
        if files.gfile.exists(path) and is_our_record(path):
            record = files.read_json(path)
            if isinstance(stored := record.get("settings"), dict) and "keep_frozen" not in stored:
                update(record, path)
                return stored
    return {}


def update_history(rows: list[Record]) -> None:
    """Up to 0.3, a run's history gave the weak training attack's figure a misleading name."""
    for row in rows:
        if "val_robust_accuracy" in row:
            row["val_weak_attack_accuracy"] = row.pop("val_robust_accuracy")


def proof_slack(attack_version: int) -> int:
    """The `slack` of proofs. Up to 0.3, whose attacks were of version 5, it was a fixed one."""
    return 1 if attack_version <= 5 else 2


def update_proofs(arrays: Record, attack_version: int) -> None:
    """Up to 0.4 proofs listed no boxes. Up to 0.3 they had no slack, and at first no transform."""
    for name in [name for name in arrays if name.endswith("_outcome") and attack_version <= 6]:
        count, search = arrays[name].size, name.removesuffix("_outcome")
        lacking = {"boxes": np.zeros(0, np.uint8), "boxends": np.zeros(count, int)}
        if proof_slack(attack_version) == 1:
            lacking["transform"] = np.zeros((count, 3), np.float32)
            arrays.setdefault("slack", np.array(1, np.uint8))
        for part, array in lacking.items():
            arrays.setdefault(f"{search}_{part}", array)


def update(record: Record, path: files.PathLike) -> None:
    """Gives a record each entry that it lacks, with the value that its release used."""
    name = os.path.basename(path)
    if name == "results.json" and "attack_version" not in record:
        record["attack_version"] = _first_or_second_attacks(record)
    if name == "results.json" and "findings" not in record:
        record["findings"] = [
            dataclasses.asdict(
                note("head", text) if "in place of logits" in text else Finding("untyped", text)
            )
            for text in record["warnings"]
            if not text.startswith("The attacks ran at ")  # It is worked out from the settings.
        ]
    if name in ("config.json", "search.json", "study.json") and "settings" in record:
        given = dict(record["settings"])
        unguarded = {"max_clean_drop": 1.0} if given.get("init_from") else {}
        _fill(record["settings"], {"class_weights": ["none"], "keep_frozen": True, **unguarded})
        record.setdefault("starting_weights", None)
        record.setdefault("drop_in", vars(config.ModelConfig.taken_from(given)))
    _fill(record, json.loads(json.dumps(_defaults_of_file(name))))


def _first_or_second_attacks(results: Record) -> int:
    """Version 2 of `standard` ran `joint_from_grey` on whatever survived the composition."""
    settings, stages = results["settings"], {stage["name"] for stage in results["stages"]}
    was_searched = "standard" in settings["attacks"] and "composition" in settings["threats"]
    has_survivors = was_searched and results["robust_accuracy"]["composition"]
    return 1 if has_survivors and "joint_from_grey" not in stages else 2


def _defaults_of_file(name: str) -> Record:
    threat = {"threat": {"norm": "linf"}}

    def training(*but: str) -> Record:
        data = {"data": _defaults(config.DataConfig)}
        return {"settings": _defaults(config.TrainConfig, but) | data | threat}

    match name:
        case "config.json":
            return training()
        case "search.json":
            return training("beta") | {"search": _defaults(config.TuneConfig)}
        case "study.json":
            attacks = _defaults(config.StudyConfig, config.GRID_SETTINGS)
            return training(*config.ROW_SETTINGS) | {"attacks": attacks}
        case "theory.json":
            return {"settings": _defaults(config.TheoryConfig)}
        case "results.json" | "job.json":
            settings = _defaults(config.AttackConfig) | _defaults(config.ModelConfig)
            own = {"own_attacks": {}, "own_answers": False}
            unknown = dict.fromkeys(("model_graph", "surrogate_graph", "search_fingerprint"))
            return {"settings": settings | threat | own, "fingerprints": unknown}
    return {"attack_version": None} if re.fullmatch(r"epoch-\d+\.json", name) else {}


def _defaults(kind: Any, but: tuple[str, ...] = ()) -> Record:
    """A new setting's default must therefore be what releases without that setting did."""
    return {
        field.name: field.default
        for field in dataclasses.fields(kind)
        if field.default is not dataclasses.MISSING and field.name not in but
    }


def _fill(record: Record, defaults: Record) -> None:
    for name, default in defaults.items():
        if not (isinstance(default, dict) and default):
            record.setdefault(name, default)
        elif isinstance(record.get(name), dict):
            _fill(record[name], default)
