// The page that compares the runs which were given to budwood dashboard.
"use strict";

/** The server has the first run at its root, and each run under its number too. */
function runHeading(app, run, index, colour) {
  const name = app.isLive ? element("a", { href: `/runs/${index + 1}/` }, run.name) : run.name;
  const heading = colouredHeading(colour, name);
  heading.title = run.path;
  return heading;
}

function outcomePairs(run, areJobs) {
  const { best } = run;
  const pairs = [["state", describeState(run)]];
  if (areJobs) {
    pairs.push(["status", best && statusBadge(best.status)]);
  } else {
    pairs.push(["winner", best ? `trial ${best.id}` : "none"]);
  }
  for (const [metric, direction] of Object.entries(run.objectives)) {
    const isFirstObjective = best?.scores[metric] === best?.score;
    const score = isFirstObjective ? scoreWithError(best) : best.scores[metric];
    pairs.push([`${metric} (${direction})`, score]);
  }
  if (best?.repeats > 1) pairs.push(["repeats", best.repeats]);
  if (best?.inexact) pairs.push(["inexact", best.inexact]);
  if (run.warning) pairs.push(["warning", asSentence(run.warning)]);
  if (run.findings.length > 0) pairs.push(["worth knowing", run.findings.join("\n")]);
  if (!areJobs) pairs.push(["trials", `${formatCount(sumOfValues(run.trials))} (${countsByStatus(run)})`]);
  pairs.push(["steps", formatCount(run.steps)], ["time", formatDuration(run.seconds)]);
  return pairs;
}

function isSetInAnyRun([, ...values]) {
  return values.some((text) => text != null && text !== "None");
}

function runSections({ runs, areJobs }) {
  const rowsOf = (key) => rowsByName(runs.map((run) => run[key]));
  const configs = runs.map((run) => withShortNumbers(run.config));
  return {
    Result: rowsByName(runs.map((run) => outcomePairs(run, areJobs))),
    [areJobs ? "Configuration" : "The winner's configuration"]: rowsByName(configs),
    [areJobs ? "Latest metrics" : "The winner's metrics"]: rowsOf("metrics"),
    [areJobs ? "Notes" : "The winner's notes"]: rowsOf("notes"),
    Settings: rowsOf("settings").filter(isSetInAnyRun),
    Space: rowsOf("space"),
  };
}

function runsPanel(app) {
  const warnings = element("div.card.warning", { hidden: true });
  const table = sideBySideCard("runs");
  let metrics = [];
  const figure = plotPanel(app, {
    name: "runs",
    title: "Progress",
    load: () => app.fetchData("runs/figure", { metric: chosenMetric("runs", metrics) ?? "" }),
    controls: () => [metricMenu("runs", metrics)],
    logAxes: "xy",
    onClick: () => {}, // A point may be of another run's trial.
  });

  async function update(run) {
    const page = await app.fetchData("runs");
    ({ metrics } = page);
    warnings.hidden = page.warnings.length === 0;
    patch(warnings, ...page.warnings.map((text) => element("p", {}, asSentence(text))));
    const headings = page.runs.map((each, index) =>
      runHeading(app, each, index, run.colours[index % run.colours.length]),
    );
    const notes = [...page.notes];
    if (app.where) notes.push("The filter does not apply to this page.");
    table.show(headings, runSections(page), notes.join(" "));
    await figure.update(run);
  }

  return { nodes: [warnings, ...figure.nodes, table.node], update };
}
