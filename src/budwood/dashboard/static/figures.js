// Figures: the server draws them, and the page adds its theme, log scales and gestures.
"use strict";

const PLOT_OPTIONS = {
  responsive: true,
  displaylogo: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};
const choices = {}; // For each view: its metric, and the axes that are on a log scale.

// Plotly takes a second to start, so it is loaded once the server has been set to work.
let plotlyIsReady;
function loadPlotly() {
  return (plotlyIsReady ??= window.Plotly ?? new Promise((onload, onerror) =>
    document.head.append(element("script", { src: "plotly.js", onload, onerror }))));
}

async function plot(frame, figure, revision, logAxes = "") {
  await loadPlotly();
  const layout = structuredClone(figure.layout);
  const colour = (name) => getComputedStyle(frame).getPropertyValue(name);
  layout.font.color = colour("--soft");
  layout.modebar = { bgcolor: "transparent", color: colour("--soft"), activecolor: colour("--ink") };
  Object.assign(layout.hoverlabel, { bgcolor: colour("--card"), bordercolor: colour("--soft") });
  layout.hoverlabel.font.color = colour("--ink");
  layout.uirevision = revision + logAxes;
  layout.selectionrevision = Math.random();
  for (const note of layout.annotations) if (note.name === "tick") note.bgcolor = colour("--card");
  for (const [name, axis] of Object.entries(layout)) {
    if (/^[xy]axis/.test(name) && logAxes.includes(name[0])) {
      axis.type = "log";
      delete axis.range;
    }
  }
  if (layout.grid && frame.clientWidth < 640) {
    const rows = Object.keys(layout).filter((name) => name.startsWith("xaxis")).length;
    Object.assign(layout.grid, { rows, columns: 1 });
    layout.height = 260 * rows + 80;
  }
  frame.style.height = `${layout.height}px`;
  await Plotly.react(frame, figure.data, layout, PLOT_OPTIONS);
}

function quoted(value) {
  return /^[\w./+-]+$/.test(value) ? value : `"${value.replaceAll('"', '""')}"`;
}

// The terms that keep the selected dots, for each column that they lie on.
function termsFor(points) {
  const byColumn = Map.groupBy(points.filter((point) => point.data.meta), (point) => point.data.meta);
  return [...byColumn].flatMap(([column, own]) => {
    const name = quoted(column);
    const values = [...new Set(own.map((point) => point.customdata[1]))];
    if (values.length === 1 || values.some((value) => typeof value !== "number")) {
      return [`${name} = ${values.map((value) => quoted(String(value))).join("|")}`];
    }
    const outwards = (value, round) => {
      const unit = 10 ** (Math.floor(Math.log10(Math.abs(value) || 1)) - 3);
      return Number.isInteger(value) ? value : Number((round(value / unit) * unit).toPrecision(5));
    };
    const [low, high] = [outwards(Math.min(...values), Math.floor), outwards(Math.max(...values), Math.ceil)];
    return [`${name} >= ${low}`, `${name} <= ${high}`];
  });
}

function figurePanel(app, view, facts, half) {
  const chosen = (choices[view] ??= { logAxes: "" });
  if (!facts.metrics.includes(chosen.metric)) chosen.metric = facts.metrics[0];
  const [frame, remark] = [element("div.figure"), element("p.soft", { hidden: true })];
  let figure;

  async function redraw() {
    const isNew = !frame.on;
    await plot(frame, figure, `${chosen.metric} ${app.where}`, chosen.logAxes);
    if (!isNew) return;
    frame.on("plotly_click", ({ points }) => app.openTrial([].concat(points[0].customdata)[0]));
    frame.on("plotly_selected", (selection) => app.narrow(termsFor(selection?.points ?? [])));
  }

  async function update() {
    [figure] = await Promise.all([app.ask(`view/${view}`, chosen.metric ?? ""), loadPlotly()]);
    const problem = figure.unavailable ?? (figure.data.length ? "" : "nothing to show");
    [frame.hidden, remark.hidden] = [Boolean(problem), !problem];
    if (problem) remark.textContent = sentence(problem);
    else if (frame.isConnected) await redraw();
  }

  const controls = [...facts.logAxes].map((axis) => {
    const button = element("button", { ariaPressed: chosen.logAxes.includes(axis) }, `log ${axis}`);
    button.onclick = () => {
      const isOn = (button.ariaPressed = !chosen.logAxes.includes(axis));
      chosen.logAxes = isOn ? chosen.logAxes + axis : chosen.logAxes.replace(axis, "");
      if (figure?.data) redraw();
    };
    return button;
  });
  if (facts.metrics.length > 1) {
    const options = facts.metrics.map((name) => new Option(name, name, false, name === chosen.metric));
    const onchange = ({ target }) => ((chosen.metric = target.value), app.redraw());
    controls.unshift(element("select", { ariaLabel: "Metric", onchange }, ...options));
  }
  if (app.isLive && ["parallel", "parameters"].includes(view)) {
    controls.unshift(element("span", {}, "Drag over dots to filter"));
  }
  const node = card(facts.title, element("div", {}, frame, remark), { half, controls });
  node.id = view;
  return { node, update };
}
