"""Regret against training, on the two sets of curves."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.search import curves, ours, peers

BUDGET = 1000
_RESAMPLES = 1000
_TIMES = np.geomspace(0.5, 20, 60)
"""The times at which regret is taken, in whole trainings of a task's median configuration."""
_ONLY_HELD_OUT = ("Syne Tune ASHA + CQR", "Budwood, no state")
"""These tools run only on the held-out tasks, to save hours. With four trials at once, all do."""
_INTERVAL = [0.025, 0.975]


class _Regrets(NamedTuple):
    """For each tool, an array of regrets whose first two axes are the task and the seed."""

    by_step: dict[str, np.ndarray]
    by_time: dict[str, np.ndarray]


class _Panel(NamedTuple):
    """One chart of the picture."""

    title: str
    x_label: str
    x_values: np.ndarray
    regrets: dict[str, np.ndarray]


def _collect(results, folder, set_name, task_numbers, seeds, parallel):
    """Run every tool's searches on some tasks of a set, unless `results` has them already."""
    regrets = _Regrets(by_step={}, by_time={})
    tasks = {number: curves.SETS[set_name](folder, number) for number in task_numbers}
    for tool in (*ours.SETTINGS, *peers.PEERS):
        if tool in _ONLY_HELD_OUT and not all(map(curves.is_held_out, task_numbers)):
            continue
        if tool == "Budwood, no state" and parallel > 1:
            continue
        search = ours.search if tool in ours.SETTINGS else peers.search
        by_step = np.empty((len(tasks), len(seeds), BUDGET))
        by_time = np.empty((len(tasks), len(seeds), len(_TIMES)))
        for row, (number, task) in enumerate(tasks.items()):
            training_seconds = curves.STEPS * peers.usual_seconds(task)
            for column, seed in enumerate(seeds):
                compute = partial(search, tool, task, 1000 * number + seed, parallel, BUDGET)
                losses, seconds = results.get(tool, (set_name, number, seed, parallel), compute).T
                regret = task.regret(losses)
                by_step[row, column] = regret
                steps_done = np.searchsorted(np.cumsum(seconds), _TIMES * training_seconds, "right")
                # Before the first step, the regret has its highest value.
                by_time[row, column] = np.append(2, regret)[steps_done]
        regrets.by_step[tool] = by_step
        regrets.by_time[tool] = by_time
    return regrets


def _resampled(regrets, rng):
    """Return many mean curves, each with the seeds drawn anew. The tasks stay as they are."""
    tasks, seeds, _ = regrets.shape
    counts = rng.multinomial(seeds, [1 / seeds] * seeds, (_RESAMPLES, tasks))
    return counts.reshape(_RESAMPLES, -1) @ regrets.reshape(tasks * seeds, -1) / (tasks * seeds)


def _speed_up(regrets, goal):
    """Return the budget divided by the steps to reach the regret `goal`; 0 if that is never."""
    has_reached = regrets <= np.asarray(goal)[..., None]
    steps_needed = has_reached.argmax(-1) + 1
    return np.where(has_reached.any(-1), BUDGET / steps_needed, 0)


def _print_table(title, regrets):
    rng = np.random.default_rng(0)
    means = {tool: array.mean((0, 1)) for tool, array in regrets.items()}
    drawn = {tool: _resampled(array, rng) for tool, array in regrets.items()}
    print(f"\n{title}: regret at 100, 333 and 1,000 steps; Budwood's speed-up to the last")
    for tool, mean in means.items():
        cells = [
            f"{mean[step - 1]:6.3f} ± {1.96 * drawn[tool][:, step - 1].std():.3f}"
            for step in (100, 333, BUDGET)
        ]
        if not tool.startswith("Budwood"):
            low, high = np.quantile(_speed_up(drawn["Budwood"], drawn[tool][:, -1]), _INTERVAL)
            cells.append(f"{_speed_up(means['Budwood'], mean[-1]):5.1f}x ({low:.1f} to {high:.1f})")
        print(f"  {tool:24}{'  '.join(cells)}", flush=True)


def _plot(panels, path):
    from matplotlib.figure import Figure

    figure = Figure((13, 7.5), layout="constrained")
    rng = np.random.default_rng(0)
    *charts, legend_corner = figure.subplots(2, 3).ravel()
    for chart, panel in zip(charts, panels, strict=True):
        _draw_panel(chart, panel, rng)
    legend_corner.legend(*charts[0].get_legend_handles_labels(), loc="center", frameon=False)
    legend_corner.axis("off")
    figure.savefig(path, dpi=90)


def _draw_panel(chart, panel, rng):
    colours = {tool: f"C{index}" for index, tool in enumerate([*peers.PEERS, *ours.SETTINGS])}
    colours |= {"Budwood": "black", "Budwood, no state": "grey"}
    x_values = panel.x_values
    for tool, regrets in panel.regrets.items():
        band = np.quantile(_resampled(regrets, rng), _INTERVAL, 0)
        chart.fill_between(x_values, *band, color=colours[tool], alpha=0.15, linewidth=0)
        width = 2.5 if tool == "Budwood" else 1.2
        chart.plot(x_values, regrets.mean((0, 1)), color=colours[tool], label=tool, linewidth=width)

    right = x_values[-1]
    chart.set(title=panel.title, xlabel=panel.x_label, ylabel="mean regret", xscale="log")
    chart.set(xlim=(max(x_values[0], right / 50), right), ylim=(None, 1.1))
    round_numbers = (digit * 10**power for power in range(4) for digit in (1, 2, 5))
    ticks = [number for number in round_numbers if right / 50 <= number <= right]
    chart.set_xticks(ticks, map(str, ticks))
    chart.minorticks_off()
    chart.grid(alpha=0.3, which="both")


def main(results, folder, seeds, picture):
    steps = np.arange(1, BUDGET + 1)
    panels = []
    for parallel in (1, 4):
        for name, task_class in curves.SETS.items():
            all_tasks = range(task_class.task_count)
            held_out = [number for number in all_tasks if curves.is_held_out(number)]
            regrets = _collect(results, folder, name, held_out, seeds, parallel)
            title = f"{name}, {len(held_out)} held-out tasks, {parallel} at once"
            _print_table(title, regrets.by_step)
            panels.append(_Panel(f"{name}, {parallel} at once", "steps", steps, regrets.by_step))
            if parallel == 1:
                on_all_tasks = _collect(results, folder, name, all_tasks, seeds, parallel)
                _print_table(f"{name}, all {len(all_tasks)} tasks", on_all_tasks.by_step)
            if parallel == 1 and name == "LCBench":
                label = "seconds / those of a median whole trial"
                time_panel = _Panel(f"{name}, 1 at once, by time", label, _TIMES, regrets.by_time)
    # The picture's first row has the searches with one trial at once.
    panels.insert(len(curves.SETS), time_panel)
    _plot(panels, picture)
