"""Whole commands beside another checkout's: their times, and the breaks that only one finds."""

import functools
import tempfile
from pathlib import Path

from benchmarks import commands
from benchmarks.colour_networks import colour_parser, networks
from benchmarks.published_model import load_published
from benchmarks.record import Record

# The published networks were not trained against warps, and few images withstand wider ones.
_SMALL_WARPS = ["--max_rotation=5", "--max_translation=1"]
_SHIPPED = ("mnist_composition", "mnist_certified", "mnist_certified_small_noise")


def main() -> None:
    parser = colour_parser(__doc__, "against_release.json")
    parser.add_argument("--weights", required=True, help="the TRADES authors' weights, as an .npz")
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--digits", type=int, nargs=4, default=(500, 500, 100, 100))
    commands.add_baseline(parser)
    args = parser.parse_args()
    record, jobs = Record(args.output), {}
    for name, (path, epsilon) in networks(args.published.resolve()).items():
        jobs[name] = [f"--model={path}", f"--dataset={args.cifar10.resolve()}"]
        jobs[name] += [f"--epsilon={epsilon}", *_SMALL_WARPS * (path.suffix == ".onnx")]
    with tempfile.TemporaryDirectory() as folder:
        load_published(args.weights).save(trades := Path(folder, "trades.keras"))
        mnist = f"--dataset={args.mnist.resolve()}"
        jobs["trades"] = [f"--model={trades}", mnist, "--epsilon=0.3", "--threats=linf"]
        jobs |= {name: [f"--model={name}", mnist] for name in _SHIPPED}
        for (name, flags), count in zip(jobs.items(), [*args.counts, *args.digits], strict=True):
            given = [*flags, f"--num_examples={count}"]
            found = [
                record.measure(
                    f"{label}: {name}", functools.partial(commands.evaluate, place, given)
                )
                for label, place in commands.checkouts(args).items()
            ]
            for threat in found[0]["standing"]:
                before, now = (int(each["standing"][threat], 16) for each in (found[0], found[-1]))
                lost, won = (now & ~before).bit_count(), (before & ~now).bit_count()
                print(f"{name} under {threat}: misses {lost} breaks, and finds {won} more")


if __name__ == "__main__":
    main()
