// The page as a whole: its tabs, its filter, its theme, and keeping up with the run.
//
// The URL's hash holds the route and the filter, as in "#trials?lr<0.1". Each route shows some
// panels. A panel is an object with `nodes`, to put on the page, and `update(run)`, to fill them.
// The live dashboard asks the server for its data. A report has all its data in RECORDED.
"use strict";

const TABS = {
  overview: { title: "Overview", views: ["best", "curves"], isAlwaysOffered: true },
  trials: { title: "Trials", views: [], isAlwaysOffered: true },
  parameters: { title: "Parameters", views: ["parallel", "importance", "parameters"] },
  front: { title: "Pareto front", views: ["front"] },
  population: { title: "Population", views: ["family", "schedule"] },
  timeline: { title: "Timeline", views: ["timeline", "endings"] },
};
const POLL_MILLISECONDS = 1000;
const TYPING_PAUSE_MILLISECONDS = 400;

const byId = (id) => document.getElementById(id);
const page = byId("page");
const filterInput = byId("where");

/** What is on the page at present. The keys are compared to find out what must be drawn again. */
const drawn = { panels: [], layoutKey: null, contentKey: null };

/** What the panels may ask of the page. */
const app = {
  isLive: typeof RECORDED === "undefined",
  where: "",

  /** Returns the hash for a route, with the filter kept. */
  link(route, where = app.where) {
    if (where && app.isLive) return `#${route}?${encodeURIComponent(where)}`;
    return `#${route}`;
  },

  trialLink(id, text) {
    return element("a", { href: app.link(`trial/${id}`) }, text);
  },

  openTrial(id) {
    if (id != null) location.hash = app.link(`trial/${id}`);
  },

  /** Draws the panels again, even though the run has not changed. */
  redraw() {
    drawn.contentKey = null;
    refreshAfterInput();
  },

  addToFilter(terms) {
    if (!app.isLive || terms.length === 0) return;
    setFilter([app.where, ...terms].filter(Boolean).join(", "));
  },

  async fetchData(path, metric) {
    return app.isLive ? askServer(path, metric) : recordedAnswer(path, metric);
  },
};

async function askServer(path, metric) {
  const query = new URLSearchParams({ where: app.where });
  if (metric) query.set("metric", metric);
  let response;
  try {
    response = await fetch(`api/${path}?${query}`);
  } catch {
    throw new Error("budwood dashboard is no longer running");
  }
  const body = await response.json();
  if (!response.ok) throw new Error(body.problem);
  return body;
}

function recordedAnswer(path, metric) {
  const answer = RECORDED.answers[metric == null ? path : `${path}/${metric}`];
  if (answer == null) {
    return { unavailable: "a report has pages for the best and the failed trials only" };
  }
  return structuredClone(answer); // Plotly changes the data that it is given.
}

function parseHash() {
  const { route, encodedFilter } = location.hash.match(
    /^#?(?<route>[^?]*)\??(?<encodedFilter>.*)/s,
  ).groups;
  return { route: route || "overview", encodedFilter };
}

// Drawing.

/** Returns those of a tab's views that can be drawn of this run. */
function availableViews(tab, run) {
  return tab.views.filter((name) => name in run.views);
}

function figurePanels(tab, run, isHalfWidth) {
  return availableViews(tab, run).map((name) =>
    figurePanel(app, name, run.views[name], isHalfWidth),
  );
}

/** Makes the panels of a route. An unknown route shows the overview. */
function panelsFor(route, run) {
  const trialRoute = route.match(/^trial\/(?<id>\d+)$/);
  if (trialRoute) return [trialPanel(app, trialRoute.groups.id)];
  if (route === "trials") return [tablePanel(app, "Trials", "trials")];
  if (route !== "overview" && Object.hasOwn(TABS, route)) {
    return figurePanels(TABS[route], run, false);
  }
  return [
    factsPanel(app),
    ...figurePanels(TABS.overview, run, true),
    tablePanel(app, "Leaders", "leaders"),
  ];
}

function describeState(run) {
  if (run.running) return app.isLive ? "Running" : "Written while it ran";
  return run.reason ? `Ended, as ${run.reason}` : "";
}

function drawHeader(run, route) {
  document.title = `${run.name} · Budwood`;
  byId("name").textContent = run.name;
  byId("name").title = run.path;
  byId("state").textContent = describeState(run);
  byId("state").className = run.running && app.isLive ? "live" : "";
  const share = `${formatCount(run.matching)} of ${formatCount(sumOfValues(run.trials))} trials`;
  byId("matching").textContent = app.where ? share : "";

  const links = [];
  for (const [name, tab] of Object.entries(TABS)) {
    if (tab.isAlwaysOffered || availableViews(tab, run).length > 0) {
      const ariaCurrent = name === route ? "page" : null;
      links.push(element("a", { href: app.link(name), ariaCurrent }, tab.title));
    }
  }
  byId("tabs").replaceChildren(...links);
}

function replacePanels(panels) {
  for (const frame of page.querySelectorAll(".figure")) window.Plotly?.purge(frame);
  drawn.panels = panels;
  page.replaceChildren(...panels.flatMap((panel) => panel.nodes));
}

async function drawPage() {
  const { route, encodedFilter } = parseHash();
  app.where = app.isLive ? decodeURIComponent(encodedFilter) : RECORDED.where;
  if (document.activeElement !== filterInput) filterInput.value = app.where;
  const run = await app.fetchData("run");

  const layoutKey = JSON.stringify([route, run.views, document.documentElement.dataset.theme]);
  // A log grows with no change to the record, so a running run is drawn again every time.
  const moment = run.running ? Date.now() : null;
  const contentKey = JSON.stringify([layoutKey, app.where, run.version, moment]);
  if (contentKey === drawn.contentKey) return;

  drawHeader(run, route);
  if (layoutKey !== drawn.layoutKey) {
    replacePanels(panelsFor(route, run));
    drawn.layoutKey = layoutKey;
  }
  await Promise.all(drawn.panels.map((panel) => panel.update(run)));
  drawn.contentKey = contentKey;
}

async function drawPageOrProblem() {
  const problem = byId("problem");
  const hashAtStart = location.hash;
  try {
    await drawPage();
    problem.hidden = true;
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
  }
  // If the user has moved on meanwhile, another refresh is already waiting.
  page.ariaBusy = location.hash !== hashAtStart;
}

let latestRefresh = Promise.resolve();

/** Draws the page after any earlier refresh, so that no late answer overwrites a newer one. */
function refresh() {
  latestRefresh = latestRefresh.then(drawPageOrProblem);
  return latestRefresh;
}

/** Marks the page as busy until it shows what the user has just asked for. */
function refreshAfterInput() {
  page.ariaBusy = true;
  refresh();
}

async function poll() {
  const began = performance.now();
  if (!document.hidden || drawn.layoutKey == null) await refresh();
  if (!app.isLive) return;
  // A large run is slow to draw, and must not keep the browser busy all the time.
  const drawingTime = performance.now() - began;
  setTimeout(poll, Math.max(POLL_MILLISECONDS, 2 * drawingTime));
}

// The controls.

function setFilter(where) {
  filterInput.value = where;
  history.replaceState(null, "", app.link(parseHash().route, where.trim()));
  refreshAfterInput();
}

function setUpFilter() {
  let typingTimer;
  filterInput.oninput = () => {
    clearTimeout(typingTimer);
    typingTimer = setTimeout(() => setFilter(filterInput.value), TYPING_PAUSE_MILLISECONDS);
  };
  byId("filter").onsubmit = (event) => {
    event.preventDefault();
    clearTimeout(typingTimer);
    setFilter(filterInput.value);
  };
  // A report can only show the filter that it was written with.
  filterInput.readOnly = !app.isLive;
  if (!app.isLive && !RECORDED.where) byId("filter").style.visibility = "hidden";
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  if (drawn.layoutKey != null) refresh();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function setUpTheme() {
  setTheme(prefersDark.matches);
  prefersDark.onchange = () => setTheme(prefersDark.matches);
  byId("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
}

setUpTheme();
setUpFilter();
window.onhashchange = () => {
  scrollTo(0, 0);
  refreshAfterInput();
};
page.ariaBusy = true;
poll();
loadPlotly();
