"""How much time and memory a run will take, from a few timed steps."""

import time
from collections.abc import Callable

import tensorflow as tf

from tf_crobust.config import TrainConfig
from tf_crobust.runtime import memory
from tf_crobust.runtime.hardware import span_over_workers
from tf_crobust.runtime.progress import duration
from tf_crobust.store import files
from tf_crobust.store.jobs import JobFolder
from tf_crobust.training import checkpoints
from tf_crobust.training.plan import Plan
from tf_crobust.training.run import RUN, describe, plan_for
from tf_crobust.training.trainer import Trainer

_TIMED_SECONDS = 2.0


def estimate(
    config: TrainConfig, output_dir: files.PathLike, strategy: tf.distribute.Strategy | None = None
) -> str:
    """What the run is, and what it still needs. It makes the run's checks, and writes nothing."""
    plan = plan_for(config, output_dir, strategy)
    if not JobFolder(RUN, output_dir, plan.record()).stored:
        plan.refuse_unfit()
    latest, step = checkpoints.load_latest(output_dir), seconds_per_step(plan)
    left = plan.total_steps - (latest.progress.step if latest else 0)
    peaks = ", ".join(f"{size / 1e9:.1f} GB of {place}" for place, size in memory.peaks().items())
    return (
        f"{describe(plan)}\n"
        f"Time: about {duration(left * step)}, for {left:,} steps of {1000 * step:,.0f} ms.\n"
        f"Memory: {peaks}.\nNothing was written."
    )


def seconds_per_step(plan: Plan) -> float:
    """The time of one of the run's last steps, which are its slowest."""
    step = Trainer(plan, plan.build_model(), "", 0).trial_step()
    return _seconds_per_call(step, plan.strategy)


def _seconds_per_call(job: Callable[[], object], strategy: tf.distribute.Strategy) -> float:
    def timed(calls: int) -> float:
        began = time.monotonic()
        for _ in range(calls):
            job()
        return (time.monotonic() - began) / calls

    job()  # The first call traces.
    once = timed(1)
    # Workers must make the same number of calls.
    calls = span_over_workers(strategy, int(_TIMED_SECONDS / once))[0]
    return timed(calls) if calls else once
