// Comparing a few trials: the boxes that tick them in a table, and the page that shows them.
"use strict";

const TICKED_SETTING = "compare.trials";
/** Each compared trial has a colour of its own, and results/plots/style.py has this many. */
const MOST_TICKED = 8;
/** These say when and where a step was reported, and so are no results to compare. */
const FIELDS_OF_A_REPORT = ["step", "timestamp", "host", "pid"];

function tickedIds() {
  const numbers = address.get(TICKED_SETTING)?.match(/\d+/g) ?? [];
  return [...new Set(numbers.map(Number))];
}

function setTicked(id, isTicked) {
  const ids = tickedIds().filter((other) => other !== id);
  if (isTicked) ids.push(id);
  address.change({ [TICKED_SETTING]: ids.join(" ") });
}

function tickBox(id) {
  const ids = tickedIds();
  const checked = ids.includes(id);
  const disabled = !checked && ids.length >= MOST_TICKED;
  return element("input", {
    type: "checkbox",
    checked,
    disabled,
    ariaLabel: `Compare trial ${id}`,
    title: disabled ? `Up to ${MOST_TICKED} trials can be compared` : "Compare this trial",
    onchange: ({ target }) => setTicked(id, target.checked),
  });
}

/** Returns the controls above a table that lead to the comparison. */
function compareControls() {
  const count = tickedIds().length;
  if (count === 0) return [element("span", { key: "hint" }, "Tick trials to compare them")];
  const text = `Compare ${count} ${count === 1 ? "trial" : "trials"}`;
  const untick = () => address.change({ [TICKED_SETTING]: null });
  return [
    element("a", { key: "compare", href: address.link("compare") }, text),
    element("button", { key: "untick", onclick: untick }, "Untick all"),
  ];
}

function resultPairs(trial) {
  const pairs = [["status", statusBadge(trial.status)]];
  if (trial.reason) pairs.push(["why", trial.reason]);
  pairs.push(...Object.entries(trial.scores));
  if (trial.standard_error != null) pairs.push(["mean ± standard error", scoreWithError(trial)]);
  if (trial.repeats > 1) pairs.push(["repeats", trial.repeats]);
  if (trial.partial) pairs.push(["partial", "it cannot win"]);
  if (trial.score != null && !trial.feasible) pairs.push(["constraints", "not met"]);
  if (trial.inexact) pairs.push(["inexact", trial.inexact]);
  if (trial.outdated) pairs.push(["outdated", `revision ${trial.revisions.join(" and ")}`]);
  if (trial.score != null) pairs.push(["step of the score", trial.step]);
  pairs.push(["steps done", trial.stepsDone]);
  if (trial.parent != null) pairs.push(["parent", `trial ${trial.parent}`]);
  return pairs;
}

function metricPairs(trial) {
  const metrics = trial.metrics.filter(([name]) => !FIELDS_OF_A_REPORT.includes(name));
  return metrics.map(([name, value, otherStep]) => {
    if (otherStep == null) return [name, value];
    return [name, element("span", {}, metricNode(name, value, otherStep))];
  });
}

function trialHeading(app, trial) {
  const ariaLabel = `Remove trial ${trial.id}`;
  const remove = element("button", { ariaLabel, onclick: () => setTicked(trial.id, false) }, "×");
  return colouredHeading(trial.colour, app.trialLink(trial.id, `trial ${trial.id}`), remove);
}

function comparedSections(trials) {
  return {
    Result: rowsByName(trials.map(resultPairs)),
    Configuration: rowsByName(trials.map((trial) => withShortNumbers(trial.config))),
    "Metrics at the score": rowsByName(trials.map(metricPairs)),
    Notes: rowsByName(trials.map((trial) => trial.notes)),
  };
}

function comparePanel(app) {
  const table = sideBySideCard("compare");
  let trials = [];
  const metrics = () => [...new Set(trials.flatMap((trial) => trial.curveMetrics))];
  const curves = plotPanel(app, {
    name: "compare",
    title: "Learning curves",
    load: () => overlaidCurves(app, trials, chosenMetric("compare", metrics())),
    controls: () => [metricMenu("compare", metrics())],
    logAxes: "xy",
  });
  const [curvesCard] = curves.nodes;

  async function update(run) {
    const ids = tickedIds();
    const shownIds = ids.slice(0, MOST_TICKED);
    const answers = await Promise.all(shownIds.map((id) => app.fetchData(`trial/${id}`)));
    const notes = [];
    trials = [];
    for (const [index, answer] of answers.entries()) {
      if (answer.unavailable) {
        notes.push(`Trial ${ids[index]} is not shown: ${answer.unavailable}.`);
      } else {
        trials.push({ ...answer, colour: run.colours[index] });
      }
    }
    if (ids.length > MOST_TICKED) notes.push(`Only the first ${MOST_TICKED} trials are shown.`);
    if (ids.length < 2) notes.push("To add trials, tick them in the table of trials.");
    const headings = trials.map((trial) => trialHeading(app, trial));
    table.show(headings, comparedSections(trials), notes.join(" "));
    curvesCard.hidden = trials.every((trial) => trial.stepsDone < 2);
    if (!curvesCard.hidden) await curves.update(run);
  }

  return { nodes: [curvesCard, table.node], update };
}
