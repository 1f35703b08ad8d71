"""Add a run of the paper's MNIST recipe to a bundle, or take its weights back as an ordinary run.

python -m benchmarks.portable.paper_run --mnist=mnist.npz --defense=all --bundle=runs/bundle
python -m benchmarks.portable.paper_run --mnist=mnist.npz --defense=all --bundle=runs/bundle \\
    --output=runs/trained --run_dir=runs/all
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np

import tf_crobust as cr
from benchmarks.portable import bundle
from benchmarks.portable.export import as_for_a_gpu, training_step
from tf_crobust.runtime import compat
from tf_crobust.store import files
from tf_crobust.store.jobs import job_folder
from tf_crobust.training import checkpoints
from tf_crobust.training.plan import Plan, make_plan
from tf_crobust.training.run import RUN


def export(plan: Plan, folder: Path, name: str) -> None:
    with as_for_a_gpu():
        program, model = training_step(plan, plan.pipeline.batch_size)
    places = {id(value): place for place, value in enumerate(program.captured, 3)}
    state = compat.optimizer_variables(model.optimizer, model.network.trainable_weights)
    arrays = {f"input_{place}": array for place, array in enumerate(program.inputs())}
    progress = json.dumps(dataclasses.asdict(checkpoints.Progress()))
    images, labels = plan.source.read("train", 0, plan.examples.size)
    bundle.write_arrays(folder / "examples.npz", {"images": images, "labels": labels})
    bundle.write_arrays(folder / f"{name}.npz", arrays | {"progress": progress})
    record = {
        "updates": list(program.updates.items()),
        "batch_size": plan.pipeline.batch_size,
        "total_steps": plan.total_steps,
        "seed": plan.config.seed,
        "plan": fingerprint(plan),
        "weights": [places[id(variable.value)] for variable in model.network.weights],
        "optimizer": [places[id(variable.value)] for variable in state],
    }
    bundle.write_json(folder / f"{name}.json", record)
    bundle.write_program(folder, name, program.text)


def adopt(plan: Plan, folder: Path, name: str, output: Path, run_dir: str) -> None:
    """Writes the last checkpoint. The package's own trainer then exports it."""
    facts, arrays = bundle.read_json(folder / f"{name}.json"), np.load(output / f"{name}.npz")
    progress = checkpoints.Progress(**json.loads(str(arrays["progress"])))
    if facts["plan"] != fingerprint(plan):
        raise SystemExit(f"{name} was exported with other data or settings: give the same ones.")
    if progress.step < plan.total_steps:
        raise SystemExit(f"{name} is at step {progress.step:,} of {plan.total_steps:,}.")
    weights, state = ([arrays[f"input_{n}"] for n in facts[k]] for k in ("weights", "optimizer"))
    with job_folder(RUN, run_dir, plan.record()) as run:
        if run.stored and run.has("model.keras"):
            raise SystemExit(f"{run_dir} holds a finished run: give another --run_dir.")
        run.begin()
        checkpoints.save(run_dir, checkpoints.Checkpoint(progress, weights, state))
    cr.train(plan.config, run_dir)


def fingerprint(plan: Plan) -> str:
    record = plan.record()
    return files.fingerprint(json.dumps([record["settings"] | {"data": None}, record["data"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--defense", default="all")
    parser.add_argument("--beta", type=float, default=6.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", default="bfloat16")
    for smaller in ("epochs", "train_examples", "batch_size", "pgd_steps"):
        parser.add_argument(f"--{smaller}", type=int)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--output", type=Path, help="of benchmarks.portable.train")
    parser.add_argument("--run_dir", help="where to write the finished run")
    args = vars(parser.parse_args())
    mnist, folder, output, run_dir = map(args.pop, ("mnist", "bundle", "output", "run_dir"))
    if bool(output) != bool(run_dir):
        parser.error("--output and --run_dir go together")
    settings = {"recipe": "paper", "validation_examples": 0, **args}
    plan = make_plan(cr.TrainConfig(cr.DataConfig(mnist), cr.ThreatModel(0.3), **settings))
    name = f"run_{args['defense']}_beta{args['beta']:g}_seed{args['seed']}"
    if run_dir:
        adopt(plan, folder, name, output, run_dir)
    else:
        export(plan, folder, name)


if __name__ == "__main__":
    main()
