// The tabs, the filter, and keeping up with the run. A report has its answers in RECORDED.
"use strict";

const TABS = {
  overview: ["Overview", "best", "curves"],
  trials: ["Trials"],
  parameters: ["Parameters", "parallel", "importance", "parameters"],
  front: ["Pareto front", "front"],
  population: ["Population", "family", "schedule"],
  timeline: ["Timeline", "timeline", "endings"],
};
const LOOK_EVERY = 1000;
const byId = (id) => document.getElementById(id);
const [page, input, root] = [byId("page"), byId("where"), document.documentElement];

const app = {
  isLive: typeof RECORDED === "undefined",
  where: "",

  link: (place, where = app.where) => `#${place}${where && app.isLive ? `?${encodeURIComponent(where)}` : ""}`,

  openTrial(id) {
    if (id != null) location.hash = app.link(`trial/${id}`);
  },

  redraw: () => ((drawnFor = null), (page.ariaBusy = true), refresh()),

  narrow(terms) {
    if (app.isLive && terms.length) setFilter([app.where, ...terms].filter(Boolean).join(", "));
  },

  async ask(path, metric) {
    if (!app.isLive) {
      const answer = RECORDED.answers[metric == null ? path : `${path}/${metric}`];
      return structuredClone(answer) ?? { unavailable: "a report has pages for the best and the failed trials only" };
    }
    const query = new URLSearchParams({ where: app.where, ...(metric ? { metric } : {}) });
    const response = await fetch(`api/${path}?${query}`).catch(() => {
      throw new Error("budwood dashboard is no longer running");
    });
    const body = await response.json();
    if (!response.ok) throw new Error(body.problem);
    return body;
  },
};

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);

function factsPanel() {
  const node = element("div.facts");
  const fact = (title, value, ...more) =>
    element("div.card", {}, element("span.soft", {}, title), element("b", {}, value), element("span.soft", {}, ...more));

  function update(run) {
    const { best, trials, timeSpent } = run;
    const [metric, direction] = Object.entries(run.objectives).find(([name]) => best?.scores[name] === best?.score) ?? [];
    const origin = best && element("a", { href: app.link(`trial/${best.id}`) }, `trial ${best.id}, at step ${best.step}`);
    const tally = Object.entries(trials).map(([status, count]) => `${counted(count)} ${status}`);
    const share = sum(timeSpent) && `${Math.round((100 * timeSpent.training) / sum(timeSpent))}% of the workers' time is training`;
    node.replaceChildren(
      ...(metric ? [fact(`${direction === "minimize" ? "Lowest" : "Highest"} ${metric}`, shown(best?.score ?? "–"), origin)] : []),
      fact("Trials", counted(sum(trials)), tally.join(", ")),
      fact("Steps", counted(run.steps), sum(trials) > 1 ? `${(run.steps / sum(trials)).toFixed(1)} a trial` : ""),
      fact("Time", duration(run.seconds), share || ""),
    );
  }
  return { node, update };
}

function panelsFor(place, run) {
  if (/^trial\/\d+$/.test(place)) return [trialPanel(app, place.slice(6))];
  if (place === "trials") return [tablePanel(app, "Trials", "trials")];
  const isOverview = place === "overview" || !Object.hasOwn(TABS, place);
  const views = TABS[isOverview ? "overview" : place].slice(1).filter((view) => view in run.views);
  const figures = views.map((view) => figurePanel(app, view, run.views[view], isOverview));
  return isOverview ? [factsPanel(), ...figures, tablePanel(app, "Leaders", "leaders")] : figures;
}

function drawHeader(run, place) {
  document.title = `${run.name} · Budwood`;
  Object.assign(byId("name"), { textContent: run.name, title: run.path });
  const ended = run.reason ? `Ended, as ${run.reason}` : "";
  byId("state").textContent = run.running ? (app.isLive ? "Running" : "Written while it ran") : ended;
  byId("state").className = run.running && app.isLive ? "live" : "";
  byId("matching").textContent = app.where ? `${counted(run.matching)} of ${counted(sum(run.trials))} trials` : "";
  const offered = Object.entries(TABS).filter(([name, [, ...views]]) =>
    name === "overview" || !views.length || views.some((view) => view in run.views));
  byId("tabs").replaceChildren(...offered.map(([name, [title]]) =>
    element("a", { href: app.link(name), ariaCurrent: name === place ? "page" : null }, title)));
}

let [panels, built, drawnFor, queue] = [[], null, null, Promise.resolve()];

async function draw() {
  const [, path, filter] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  const place = path || "overview";
  app.where = app.isLive ? decodeURIComponent(filter) : RECORDED.where;
  if (document.activeElement !== input) input.value = app.where;
  const run = await app.ask("run");
  const shape = JSON.stringify([place, run.views, root.dataset.theme]);
  // A log grows with no change to the record.
  const state = JSON.stringify([shape, app.where, run.version, run.running && Date.now()]);
  if (state === drawnFor) return;
  drawHeader(run, place);
  if (shape !== built) {
    page.querySelectorAll(".figure").forEach((frame) => window.Plotly?.purge(frame));
    [panels, built] = [panelsFor(place, run), shape];
    page.replaceChildren(...panels.flatMap((panel) => panel.nodes ?? panel.node));
  }
  await Promise.all(panels.map((panel) => panel.update(run)));
  drawnFor = state;
}

// One at a time, so that no late answer overwrites a newer one.
function refresh() {
  return (queue = queue.then(async () => {
    const [problem, asked] = [byId("problem"), location.hash];
    try {
      await draw();
      problem.hidden = true;
    } catch (error) {
      Object.assign(problem, { hidden: false, textContent: error.message });
    }
    page.ariaBusy = asked !== location.hash;
  }));
}

function setFilter(where) {
  input.value = where;
  history.replaceState(null, "", app.link(location.hash.slice(1).split("?")[0] || "overview", where.trim()));
  page.ariaBusy = true;
  refresh();
}

async function keepUp() {
  const began = performance.now();
  if (!document.hidden || !built) await refresh();
  if (app.isLive) setTimeout(keepUp, Math.max(LOOK_EVERY, 2 * (performance.now() - began)));
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  if (built) refresh();
}
setTheme(darkness.matches);
darkness.onchange = () => setTheme(darkness.matches);
byId("theme").onclick = () => setTheme(root.dataset.theme !== "dark");

let typing;
input.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => setFilter(input.value), 400);
};
byId("filter").onsubmit = (event) => (event.preventDefault(), clearTimeout(typing), setFilter(input.value));
input.readOnly = !app.isLive;
byId("filter").style.visibility = app.isLive || RECORDED.where ? "" : "hidden";
onhashchange = () => ((page.ariaBusy = true), scrollTo(0, 0), refresh());
page.ariaBusy = true;
keepUp();
loadPlotly();
