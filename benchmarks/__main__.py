import argparse
import os
from importlib.metadata import version

import benchmarks
from benchmarks import chaos, cluster, freed_workers, offline, overhead, servers, training
from benchmarks.compare import compare

cases = {
    c.__name__: (c, *about)
    for c, about in (overhead.CASES | training.CASES | servers.CASES).items()
}
names = [*cases, "chaos", "inheritance", "freed", "cluster"]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; by default all")
parser.add_argument("--rounds", type=int, default=3, help="the median of this many is given")
parser.add_argument("--kills", type=int, default=500, help="for the case chaos")
parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", help="its folder")
options = parser.parse_args()
if unknown := set(options.cases) - set(names):
    parser.error(f"there is no case {unknown.pop()!r}")

os.environ |= offline.go_offline()
os.environ["BENCHMARK_FASHION"] = os.path.abspath(options.fashion)
print(", ".join(f"{name} {version(name)}" for name in ("budwood", "ray", "optuna", "rustuna")))
for name in options.cases or names:
    if name == "chaos":
        chaos.main(options.kills)
    elif name == "inheritance":
        from benchmarks import inheritance

        inheritance.main(options.fashion)
    elif name == "freed":
        freed_workers.main()
    elif name == "cluster":
        cluster.main(options.rounds)
    else:
        compare(*cases[name], options.rounds)
