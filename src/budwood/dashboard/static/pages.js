// The pages of the dashboard, and the panels on each.
//
// A panel is an object with `nodes`, to put on the page, and `update(run)`, to fill them. A page's
// `panels` returns a function for each panel, by a key. A panel is made once, and is kept for as
// long as the page is shown. A page with a `title` has a tab, if it `isOffered` for the run.
"use strict";

/** Returns the panels of those views that can be drawn of this run. */
function figurePanels(run, viewNames, options = {}) {
  const available = viewNames.filter((name) => name in run.views);
  return Object.fromEntries(
    available.map((name) => [name, () => figurePanel(app, name, run.views[name], options)]),
  );
}

function pageOfFigures(title, viewNames) {
  return {
    title,
    isOffered: (run) => viewNames.some((name) => name in run.views),
    panels: (run) => figurePanels(run, viewNames),
  };
}

function searchPanels(run) {
  return {
    facts: () => factsPanel(app),
    ...figurePanels(run, ["best", "curves"], { isHalfWidth: true }),
    leaders: () => tablePanel(app, "Leaders", "leaders"),
  };
}

function jobPanels(run) {
  return {
    facts: () => jobFactsPanel(app),
    ...figurePanels(run, ["metrics"]),
    ...figurePanels(run, ["throughput", "workers"], { isHalfWidth: true }),
    history: () => jobHistoryPanel(app),
  };
}

function parameterPanels(run) {
  const panels = figurePanels(run, ["parallel", "importance", "parameters"]);
  return "pair" in run.views ? { ...panels, pair: () => pairPanel(app) } : panels;
}

const PAGES = {
  overview: {
    title: "Overview",
    isOffered: () => true,
    panels: (run) => (run.isJob ? jobPanels(run) : searchPanels(run)),
  },
  trials: {
    title: "Trials",
    isOffered: () => true,
    panels: () => ({ trials: () => tablePanel(app, "Trials", "trials") }),
  },
  compare: {
    title: "Compare",
    isOffered: () => tickedIds().length > 0 || address.route === "compare",
    panels: () => ({ compare: () => comparePanel(app) }),
  },
  parameters: {
    title: "Parameters",
    isOffered: (run) => "parameters" in run.views,
    panels: parameterPanels,
  },
  means: pageOfFigures("Means", ["means"]),
  front: pageOfFigures("Pareto front", ["front"]),
  population: pageOfFigures("Population", ["family", "schedule"]),
  timeline: {
    title: "Timeline",
    isOffered: (run) => "timeline" in run.views,
    panels: (run) => figurePanels(run, run.isJob ? ["timeline"] : ["timeline", "endings"]),
  },
  runs: {
    title: "Runs",
    isOffered: (run) => run.runCount > 1,
    panels: () => ({ runs: () => runsPanel(app) }),
  },
  trial: {
    isOffered: (run, id) => /^\d+$/.test(id),
    panels: (run, id) => ({ trial: () => trialPanel(app, id) }),
  },
};

/** Returns the name and the argument of a route such as "trial/3", or null if there is no page. */
function findPage(route, run) {
  const [name, argument] = splitOnce(route, "/");
  const exists = Object.hasOwn(PAGES, name) && PAGES[name].isOffered(run, argument);
  return exists ? { name, argument } : null;
}
