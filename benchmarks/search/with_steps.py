"""Regret against training, on the two sets of curves."""

from functools import partial

import numpy as np

from benchmarks.search import curves, ours, peers

BUDGET = 1000
_RESAMPLES = 1000
_TIMES = np.geomspace(0.5, 20, 60)
"""In whole trainings of a task's median configuration."""
_ONLY_HELD_OUT = ("Syne Tune ASHA + CQR", "Budwood, no state")
"""To save hours. With four trials at once, this goes for every tool."""


def _collect(results, data, name, tasks, seeds, parallel):
    """For each tool, the regret by task, seed and step; and the same by time."""
    by_step, by_time = {}, {}
    made = {number: curves.SETS[name](data, number) for number in tasks}
    for tool in (*ours.SETTINGS, *peers.PEERS):
        if tool in _ONLY_HELD_OUT and not all(map(curves.is_held_out, tasks)):
            continue
        if tool == "Budwood, no state" and parallel > 1:
            continue
        search = ours.search if tool in ours.SETTINGS else peers.search
        by_step[tool] = np.empty((len(tasks), len(seeds), BUDGET))
        by_time[tool] = np.empty((len(tasks), len(seeds), len(_TIMES)))
        for row, (number, task) in enumerate(made.items()):
            unit = curves.STEPS * peers.usual_seconds(task)
            for column, seed in enumerate(seeds):
                compute = partial(search, tool, task, 1000 * number + seed, parallel, BUDGET)
                losses, seconds = results.get(tool, (name, number, seed, parallel), compute).T
                by_step[tool][row, column] = regret = task.regret(losses)
                done = np.searchsorted(np.cumsum(seconds), _TIMES * unit, "right")
                by_time[tool][row, column] = np.append(2, regret)[done]
    return by_step, by_time


def _resampled(regrets, rng):
    """Mean curves, with the seeds of each task drawn anew. The tasks stay as they are."""
    tasks, seeds, _ = regrets.shape
    counts = rng.multinomial(seeds, [1 / seeds] * seeds, (_RESAMPLES, tasks))
    return counts.reshape(_RESAMPLES, -1) @ regrets.reshape(tasks * seeds, -1) / (tasks * seeds)


def _speed_up(own, goal):
    """How many times fewer steps it takes to reach this regret; 0 if it never does."""
    reached = own <= np.asarray(goal)[..., None]
    return reached.any(-1) * BUDGET / (reached.argmax(-1) + 1)


def _table(title, regrets):
    rng = np.random.default_rng(0)
    means = {tool: own.mean((0, 1)) for tool, own in regrets.items()}
    drawn = {tool: _resampled(own, rng) for tool, own in regrets.items()}
    print(f"\n{title}: regret at 100, 333 and 1,000 steps; Budwood's speed-up to the last")
    for tool, mean in means.items():
        cells = [
            f"{mean[n - 1]:6.3f} ± {1.96 * drawn[tool][:, n - 1].std():.3f}"
            for n in (100, 333, BUDGET)
        ]
        if not tool.startswith("Budwood"):
            low, high = np.quantile(_speed_up(drawn["Budwood"], drawn[tool][:, -1]), [0.025, 0.975])
            cells.append(f"{_speed_up(means['Budwood'], mean[-1]):5.1f}x ({low:.1f} to {high:.1f})")
        print(f"  {tool:24}{'  '.join(cells)}", flush=True)


def _plot(panels, path):
    from matplotlib.figure import Figure

    figure, rng = Figure((13, 7.5), layout="constrained"), np.random.default_rng(0)
    colours = {tool: f"C{n}" for n, tool in enumerate([*peers.PEERS, *ours.SETTINGS])}
    colours |= {"Budwood": "black", "Budwood, no state": "grey"}
    *frames, corner = figure.subplots(2, 3).ravel()
    for frame, (title, label, x, regrets) in zip(frames, panels, strict=True):
        for tool, own in regrets.items():
            band = np.quantile(_resampled(own, rng), [0.025, 0.975], 0)
            frame.fill_between(x, *band, color=colours[tool], alpha=0.15, linewidth=0)
            width = 2.5 if tool == "Budwood" else 1.2
            frame.plot(x, own.mean((0, 1)), color=colours[tool], label=tool, linewidth=width)
        frame.set(title=title, xlabel=label, ylabel="mean regret", xscale="log")
        frame.set(xlim=(max(x[0], x[-1] / 50), x[-1]), ylim=(None, 1.1))
        ticks = (d * 10**n for n in range(4) for d in (1, 2, 5))
        frame.set_xticks(shown := [t for t in ticks if x[-1] / 50 <= t <= x[-1]], map(str, shown))
        frame.minorticks_off()
        frame.grid(alpha=0.3, which="both")
    corner.legend(*frames[0].get_legend_handles_labels(), loc="center", frameon=False)
    corner.axis("off")
    figure.savefig(path, dpi=90)


def main(results, data, seeds, picture):
    panels, steps = [], np.arange(1, BUDGET + 1)
    for parallel in (1, 4):
        for name, kind in curves.SETS.items():
            held_out = list(filter(curves.is_held_out, range(kind.tasks)))
            by_step, by_time = _collect(results, data, name, held_out, seeds, parallel)
            _table(f"{name}, {len(held_out)} held-out tasks, {parallel} at once", by_step)
            panels.append((f"{name}, {parallel} at once", "steps", steps, by_step))
            if parallel == 1:
                everything, _ = _collect(results, data, name, range(kind.tasks), seeds, parallel)
                _table(f"{name}, all {kind.tasks} tasks", everything)
            if (name, parallel) == ("LCBench", 1):
                label = "seconds / those of a median whole trial"
                panels.append((f"{name}, 1 at once, by time", label, _TIMES, by_time))
    _plot([panels[n] for n in (0, 2, 1, 3, 4)], picture)
