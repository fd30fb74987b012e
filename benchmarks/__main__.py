"""The command `python -m benchmarks`, which runs the cases that it is given."""

import argparse
import os
from importlib.metadata import version
from pathlib import Path

import benchmarks
from benchmarks import (
    capped_table,
    chaos,
    cheap,
    cluster,
    dashboard,
    found_state,
    freed_workers,
    gpu,
    growth,
    large_state,
    offline,
    overhead,
    servers,
    training,
)
from benchmarks.compare import compare, compare_checkouts
from benchmarks.search import folds, noisy, plain, timed, winners, with_steps
from benchmarks.search.results import Results
from budwood.system import gpus

COMPARISONS = {
    comparison.name: comparison
    for comparison in (
        *overhead.CASES,
        *found_state.CASES,
        *training.CASES,
        *servers.CASES,
        gpu.CASE,
    )
}
CASE_NAMES = [
    *COMPARISONS,
    *("chaos", "large", "inheritance", "populations", "freed", "cluster", "growth"),
    *("plain", "curves", "winners", "folds", "noisy", "race", "decisions", "waiting", "dashboard"),
    *("related", "sklearn", "trees", "cheap", "capped"),
]


def chosen_comparisons(names, without=()):
    """Return the comparisons among the named cases, less the tools in `without`."""
    chosen = [COMPARISONS[name] for name in names or COMPARISONS if name in COMPARISONS]
    if not gpus.visible():
        chosen = [case for case in chosen if case is not gpu.CASE]
    return [
        case._replace(tools=[tool for tool in case.tools if tool not in without]) for case in chosen
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"any of {', '.join(CASE_NAMES)}; by default all")
    add("--rounds", type=int, default=3, help="the median of this many is given")
    add("--faults", "--kills", type=int, default=3000, help="for the case chaos")
    add("--fashion", default="/usr/share/datasets/fashion-mnist", help="its folder")
    add("--curves", help="the folder of the learning curves, for the cases that need it")
    add("--seeds", type=int, default=10, help="for the cases that search")
    add("--first-seed", type=int, default=0, help="leave the seeds below it to another process")
    add("--cpu-time", action="store_true", help="for sklearn and cluster: go by CPU time")
    add("--results", default="benchmark-results", help="where figures are kept as they come")
    add("--without", action="append", default=[], metavar="TOOL", help="leave this tool out")
    add("--against", type=Path, help="a checkout of Budwood to compare with, in place of the peers")
    options = parser.parse_args()

    for name in ("curves", "winners", "related"):
        if name in options.cases and not options.curves:
            parser.error(f"the case {name} needs --curves FOLDER, as docs/benchmarks.md describes")
    if not options.cases and not options.curves:
        print("The cases curves, winners and related are left out: they need --curves FOLDER.")
    if "gpu" in options.cases and not gpus.visible():
        parser.error("the case gpu needs a GPU, and this process can see none")
    if not options.cases and not gpus.visible():
        print("The case gpu is left out: it needs a GPU.")
    if not 0 <= options.first_seed < options.seeds:
        parser.error(f"--first-seed must be from 0 to {options.seeds - 1}, the last of --seeds")
    if options.cpu_time and options.cases not in (["sklearn"], ["cluster"]):
        parser.error("--cpu-time is for the case sklearn or the case cluster, alone")
    unknown = [name for name in options.cases if name not in CASE_NAMES]
    if unknown:
        parser.error(f"there is no case {unknown[0]!r}")
    tools = {tool for case in chosen_comparisons(options.cases) for tool in case.tools}
    for tool in options.without:
        if tool not in tools:
            parser.error(f"--without takes a tool of these cases, {sorted(tools)}, not {tool!r}")
    if options.against:
        if options.without:
            parser.error("--against runs no peers, so leave --without out")
        if not (options.against / "src/budwood").is_dir():
            parser.error(f"{options.against} is no checkout of Budwood: it has no src/budwood")
        if not options.cases or not set(options.cases) <= set(COMPARISONS):
            parser.error(f"--against needs some of the cases {', '.join(COMPARISONS)}")
    return options


def run_case(name, options, results):
    seeds = range(options.first_seed, options.seeds)
    if options.against:
        compare_checkouts(COMPARISONS[name], options.rounds, options.against.resolve())
    elif name == "chaos":
        chaos.main(options.results, options.faults)
    elif name == "large":
        large_state.main(options.rounds)
    elif name == "inheritance":
        from benchmarks import inheritance  # Few cases need torch in this process.

        inheritance.main(options.fashion)
    elif name == "populations":
        from benchmarks.populations import compare as populations

        populations.main(results, options.fashion)
    elif name == "curves":
        if options.curves:
            with_steps.main(results, options.curves, seeds, Path(options.results, "regret.png"))
    elif name == "winners":
        if options.curves:
            winners.main(results, options.curves, seeds)
    elif name == "related":
        if options.curves:
            from benchmarks.search import related  # Few cases need scipy.

            related.main(results, options.curves, seeds)
    elif name == "trees":
        from benchmarks import boosted_trees  # Few cases need those libraries.

        boosted_trees.main()
    elif name == "cheap":
        cheap.main(seeds)
    elif name == "capped":
        capped_table.main()
    elif name == "plain":
        plain.main(results, seeds)
    elif name == "folds":
        folds.main(results, seeds)
    elif name == "sklearn":
        from benchmarks.search import sklearn_searches  # Few cases need scikit-learn.

        sklearn_searches.main(options.results, seeds, options.cpu_time)
    elif name == "noisy":
        noisy.main(results, seeds)
    elif name == "race":
        timed.race(results, seeds)
    elif name == "decisions":
        timed.decisions()
    elif name == "waiting":
        timed.waiting()
    elif name == "dashboard":
        dashboard.main(options.rounds)
    elif name == "freed":
        freed_workers.main()
    elif name == "growth":
        growth.main()
    elif name == "cluster":
        cluster.main(options.rounds, Path(options.results), options.cpu_time)


def main():
    options = parse_arguments()
    os.environ |= offline.go_offline()
    os.environ["BENCHMARK_FASHION"] = os.path.abspath(options.fashion)
    packages = ("budwood", "ray", "optuna", "rustuna", "torch", "torchft")
    if options.cases == ["sklearn"]:
        packages = ("budwood", "scikit-learn", "optuna", "optuna-integration")
    print(", ".join(f"{package} {version(package)}" for package in packages))
    results = Results(options.results)
    if not options.against:
        comparisons = chosen_comparisons(options.cases, options.without)
        compare(comparisons, options.rounds, Path(options.results, "comparisons.csv"))
    for name in options.cases or CASE_NAMES:
        run_case(name, options, results)


if __name__ == "__main__":
    main()
