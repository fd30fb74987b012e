import argparse
import os
from importlib.metadata import version
from pathlib import Path

import benchmarks
from benchmarks import (
    chaos,
    cluster,
    dashboard,
    freed_workers,
    large_state,
    offline,
    overhead,
    servers,
    training,
)
from benchmarks.compare import compare
from benchmarks.search import plain, timed, with_steps
from benchmarks.search.results import Results

cases = {
    c.__name__: (c, *about)
    for c, about in (overhead.CASES | training.CASES | servers.CASES).items()
}
names = [*cases, "chaos", "large", "inheritance", "freed", "cluster"]
names += ["plain", "curves", "race", "decisions", "dashboard"]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; by default all")
parser.add_argument("--rounds", type=int, default=3, help="the median of this many is given")
parser.add_argument("--faults", "--kills", type=int, default=3000, help="for the case chaos")
parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", help="its folder")
parser.add_argument("--curves", help="the folder of the learning curves, for the case curves")
parser.add_argument("--seeds", type=int, default=10, help="for curves and plain; race has half")
parser.add_argument("--results", default="benchmark-results", help="where long cases keep theirs")
options = parser.parse_args()
if "curves" in options.cases and not options.curves:
    parser.error("the case curves needs --curves FOLDER; docs/benchmarks.md says what it holds")
if not (options.cases or options.curves):
    print("The case curves is left out: it needs --curves FOLDER.")
if unknown := set(options.cases) - set(names):
    parser.error(f"there is no case {unknown.pop()!r}")

os.environ |= offline.go_offline()
os.environ["BENCHMARK_FASHION"] = os.path.abspath(options.fashion)
print(", ".join(f"{name} {version(name)}" for name in ("budwood", "ray", "optuna", "rustuna")))
results, seeds = Results(options.results), range(options.seeds)
for name in options.cases or names:
    if name == "chaos":
        chaos.main(options.results, options.faults)
    elif name == "large":
        large_state.main(options.rounds)
    elif name == "inheritance":
        from benchmarks import inheritance

        inheritance.main(options.fashion)
    elif name == "curves" and options.curves:
        with_steps.main(results, options.curves, seeds, Path(options.results, "regret.png"))
    elif name == "plain":
        plain.main(results, seeds)
    elif name == "race":
        timed.race(seeds[: max(len(seeds) // 2, 1)])
    elif name == "decisions":
        timed.decisions()
    elif name == "dashboard":
        dashboard.main(options.rounds)
    elif name == "freed":
        freed_workers.main()
    elif name == "cluster":
        cluster.main(options.rounds)
    elif name in cases:
        compare(*cases[name], 1 if name == "scale" else options.rounds)
