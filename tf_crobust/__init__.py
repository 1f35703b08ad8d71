"""Train image classifiers against l-infinity noise, rotation and translation, and measure them.

import tf_crobust as cr

threat = cr.ThreatModel(epsilon=0.3, max_rotation=30, max_translation=3)
model = cr.TradesAll(cr.networks.small_cnn((28, 28, 1), 10), threat, beta=6.0)
model.compile(optimizer=keras.optimizers.Adam())
model.fit(images, labels, batch_size=128)
model.export("run/saved_model")
cr.evaluate("run/saved_model", images, labels, threat).robust_accuracy
"""

import importlib
import os
import platform
from typing import Any

__version__ = "0.5.0"

# TensorFlow leaves oneDNN off on older x86 CPUs, where it is still half as fast again for us.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Without this, the sessions of `runtime.cores` would share TensorFlow's one pool of threads.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")

# Loaded on first use, so that `--help` and flag errors need not wait for TensorFlow.
_HOMES = {
    "UserError": "errors",
    "NoGainError": "errors",
    "ThreatModel": "threat",
    "Transform": "threat",
    "DataConfig": "config",
    "TrainConfig": "config",
    "AttackConfig": "config",
    "ModelConfig": "config",
    "TuneConfig": "config",
    "StudyConfig": "config",
    "TheoryConfig": "config",
    "Attack": "attacks",
    "Defense": "defenses",
    "Natural": "defenses",
    "TradesLinf": "defenses",
    "TradesRT": "defenses",
    "TradesUnion": "defenses",
    "TradesComposition": "defenses",
    "TradesAll": "defenses",
    "Joint": "defenses",
    "Certified": "defenses",
    "train": "training",
    "export_run": "training",
    "evaluate": "evaluation",
    "evaluate_dataset": "evaluation",
    "attack": "evaluation",
    "certify": "evaluation",
    "check": "results.gate",
    "verify": "evaluation",
    "Results": "results",
    "BetaHyperModel": "tuning",
    "tune": "tuning",
    "run_study": "study",
    "measure_stability": "evaluation",
    "compare": "report",
}
_SUBMODULES = ("attacks", "models", "networks", "data", "warp", "losses", "theory")

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
