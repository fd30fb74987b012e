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

const PAGES = {
  overview: {
    title: "Overview",
    isOffered: () => true,
    panels: (run) => ({
      facts: () => factsPanel(app),
      ...figurePanels(run, ["best", "curves"], { isHalfWidth: true }),
      leaders: () => tablePanel(app, "Leaders", "leaders"),
    }),
  },
  trials: {
    title: "Trials",
    isOffered: () => true,
    panels: () => ({ trials: () => tablePanel(app, "Trials", "trials") }),
  },
  parameters: pageOfFigures("Parameters", ["parallel", "importance", "parameters"]),
  front: pageOfFigures("Pareto front", ["front"]),
  population: pageOfFigures("Population", ["family", "schedule"]),
  timeline: pageOfFigures("Timeline", ["timeline", "endings"]),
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
