// The app: it draws the page that the address names, and keeps that page up with the run.
"use strict";

const POLL_MILLISECONDS = 1000;

const main = byId("page");

/** What is on the screen. `contentKey` stands for all that the panels were last filled from. */
const drawn = { route: null, panels: new Map(), contentKey: null };
/** How far the user had scrolled each route before leaving it. */
const scrollByRoute = new Map();

/** What the panels may ask of the app. */
const app = {
  isLive: IS_LIVE,
  /** The filter that is in force. It is empty while the address has a filter that is refused. */
  where: "",

  trialLink(id, text) {
    return element("a", { href: address.link(`trial/${id}`) }, text);
  },

  openTrial(id) {
    if (id != null) location.hash = address.link(`trial/${id}`);
  },

  addToFilter(terms) {
    if (!app.isLive || terms.length === 0) return;
    address.change({ where: [app.where, ...terms].filter(Boolean).join(", ") });
  },

  /** Returns an answer about the filtered trials, once the page may be changed to show it. */
  async fetchData(path, parameters = {}) {
    const answer = app.isLive
      ? await askServer(path, { where: app.where, ...parameters })
      : recordedAnswer(path, parameters);
    await pointerIsUp();
    return answer;
  },
};

/** Returns the run's overview. A filter that is refused is left out, and added to `problems`. */
async function fetchRun(problems) {
  let where = app.isLive ? (address.get("where") ?? "") : RECORDED.where;
  let run;
  try {
    run = await app.fetchData("run", app.isLive ? { where } : {});
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    problems.push(`All trials are shown, because ${error.message}`);
    where = "";
    run = await app.fetchData("run", { where });
  }
  app.where = where;
  return run;
}

/** Puts a route's panels on the screen. Those that are there already stay as they are. */
function placePanels(route, makers) {
  const reusable = route === drawn.route ? drawn.panels : new Map();
  const panels = new Map();
  for (const [key, make] of Object.entries(makers)) {
    panels.set(key, reusable.get(key) ?? make());
  }
  const frames = [...main.querySelectorAll(".figure")];
  const nodes = [...panels.values()].flatMap((panel) => panel.nodes);
  arrange(main, nodes);
  for (const frame of frames) {
    if (!frame.isConnected) window.Plotly?.purge(frame);
  }
  drawn.route = route;
  drawn.panels = panels;
}

async function drawPage(problems) {
  const { hash } = location;
  const { route } = address;
  const run = await fetchRun(problems);
  const page = findPage(route, run);
  if (!page) problems.push(`This run has no page “${route}”, so the overview is shown.`);
  const { name, argument } = page ?? { name: "overview" };
  drawHeader(run, name);

  // A log grows with no change to the record, so a running run is drawn again every time.
  const moment = run.running && app.isLive ? Date.now() : null;
  const { theme } = document.documentElement.dataset;
  const contentKey = JSON.stringify([hash, theme, run.version, moment]);
  if (contentKey === drawn.contentKey) return;

  const isNewRoute = route !== drawn.route;
  if (isNewRoute) scrollByRoute.set(drawn.route, scrollY);
  drawn.contentKey = null;
  placePanels(route, PAGES[name].panels(run, argument));
  const updates = [...drawn.panels.values()].map(async (panel) => panel.update(run));
  const failure = (await Promise.allSettled(updates)).find(({ status }) => status === "rejected");
  if (isNewRoute) scrollTo(0, scrollByRoute.get(route) ?? 0);
  if (failure) throw failure.reason;
  drawn.contentKey = contentKey;
}

let latestRefresh = Promise.resolve();
/** The number of the user's changes that the page does not show yet. */
let pendingChanges = 0;

async function drawPageAndProblems() {
  const problems = [];
  try {
    await drawPage(problems);
  } catch (error) {
    problems.push(error.message);
    drawState("Not up to date", false);
  }
  drawProblems(problems);
}

/** Draws the page after any earlier refresh, so that no late answer overwrites a newer one. */
function refresh() {
  latestRefresh = latestRefresh.then(drawPageAndProblems);
  return latestRefresh;
}

/** Marks the page as busy until it shows what the address says. */
async function followAddress() {
  drawControls();
  main.ariaBusy = true;
  pendingChanges += 1;
  await refresh();
  pendingChanges -= 1;
  main.ariaBusy = pendingChanges > 0;
}

/** The pause begins when a drawing ends, so a slow drawing never keeps the browser busy for good. */
async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

async function start() {
  history.scrollRestoration = "manual"; // The browser would scroll before the page is drawn.
  address.onChange = followAddress;
  window.onhashchange = followAddress;
  setUpTheme();
  setUpFilter();
  await Promise.allSettled([followAddress(), loadPlotly()]);
  if (app.isLive) setTimeout(poll, POLL_MILLISECONDS);
}

start();
