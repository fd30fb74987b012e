// The panels that show a figure. The server makes each figure's data and layout, and this script
// adds the theme, the log scales and the gestures.
"use strict";

const PLOT_OPTIONS = {
  responsive: true,
  displaylogo: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};
const NARROW_PIXELS = 640;
const BOTTOM_MARGIN_PIXELS = 48;
const VIEWS_THAT_FILTER = ["parallel", "parameters"];

let plotlyLoading = null;

/** Plotly takes a second to start, so it is loaded only once the server has been set to work. */
async function loadPlotly() {
  if (window.Plotly) return; // A report has plotly inside it.
  plotlyLoading ??= new Promise((onload, onerror) => {
    document.head.append(element("script", { src: "plotly.js", onload, onerror }));
  });
  await plotlyLoading;
}

function applyTheme(layout, frame) {
  const style = getComputedStyle(frame);
  const soft = style.getPropertyValue("--soft");
  const ink = style.getPropertyValue("--ink");
  const background = style.getPropertyValue("--card");
  layout.font.color = soft;
  layout.modebar = { bgcolor: "transparent", color: soft, activecolor: ink };
  layout.hoverlabel.bgcolor = background;
  layout.hoverlabel.bordercolor = soft;
  layout.hoverlabel.font.color = ink;
  for (const annotation of layout.annotations) {
    if (annotation.name === "tick") annotation.bgcolor = background;
  }
}

/** `letters` holds "x", "y", both or neither. */
function applyLogAxes(layout, letters) {
  for (const letter of letters) {
    for (const [name, axis] of Object.entries(layout)) {
      if (name.startsWith(`${letter}axis`)) {
        axis.type = "log";
        delete axis.range; // The server's range is for a linear axis.
      }
    }
  }
}

function stackSubplots(layout) {
  const subplotCount = Object.keys(layout).filter((name) => name.startsWith("xaxis")).length;
  layout.grid.rows = subplotCount;
  layout.grid.columns = 1;
  layout.height = 260 * subplotCount + 80;
}

function isNote(annotation) {
  return annotation.name === "note";
}

/** Draws a figure in `frame`, with the zoom that the address has for the figure's `name`. */
async function plot(frame, figure, name, logAxes = "") {
  await loadPlotly();
  await pointerIsUp();
  const { data, layout } = structuredClone(figure); // Plotly changes the data that it is given.
  // The page shows the notes as text under the figure, where they can wrap.
  layout.annotations = layout.annotations.filter((annotation) => !isNote(annotation));
  layout.margin.b = BOTTOM_MARGIN_PIXELS;
  applyTheme(layout, frame);
  applyLogAxes(layout, logAxes);
  if (layout.grid && frame.clientWidth < NARROW_PIXELS) stackSubplots(layout);
  applyZoom(layout, name);
  applyHiddenTraces(data, layout, name);
  layout.uirevision = name; // This keeps the tool that the user has chosen, such as panning.
  layout.selectionrevision = Math.random(); // A new value clears the box that the user dragged.
  frame.style.height = `${layout.height}px`;
  await Plotly.react(frame, data, layout, PLOT_OPTIONS);
}

/** Returns a name or a value as one word of a filter. */
function filterWord(text) {
  if (/^[\w./+-]+$/.test(text)) return text;
  return `"${text.replaceAll('"', '""')}"`;
}

/** Shortens a bound to four digits. `round` is Math.floor or Math.ceil, so that no dot is lost. */
function roundBound(value, round) {
  if (Number.isInteger(value)) return value;
  const unit = 10 ** (Math.floor(Math.log10(Math.abs(value))) - 3);
  return Number((round(value / unit) * unit).toPrecision(5));
}

/** Returns the terms of a filter that keeps these values of a column. */
function termsForValues(column, values) {
  const name = filterWord(column);
  const isRange = values.length > 1 && values.every((value) => typeof value === "number");
  if (!isRange) {
    const words = values.map((value) => filterWord(String(value)));
    return [`${name} = ${words.join("|")}`];
  }
  const low = roundBound(Math.min(...values), Math.floor);
  const high = roundBound(Math.max(...values), Math.ceil);
  return [`${name} >= ${low}`, `${name} <= ${high}`];
}

/** Returns the terms of a filter that keeps the selected dots, in each column that they lie on. */
function termsForSelection(points) {
  // The server puts a column's name in a trace's `meta`, and [trial id, value] in each dot's data.
  const dots = points.filter((point) => point.data.meta);
  const terms = [];
  for (const [column, dotsOfColumn] of Map.groupBy(dots, (dot) => dot.data.meta)) {
    const values = new Set(dotsOfColumn.map(({ customdata: [, value] }) => value));
    terms.push(...termsForValues(column, [...values]));
  }
  return terms;
}

function trialIdOf(point) {
  return Array.isArray(point.customdata) ? point.customdata[0] : point.customdata;
}

function logAxisButton(letter, figureName) {
  const letters = address.get(`${figureName}.log`) ?? "";
  const isLog = letters.includes(letter);
  const toggled = isLog ? letters.replace(letter, "") : letters + letter;
  const onclick = () =>
    address.change({ [`${figureName}.log`]: toggled, [`${figureName}.zoom`]: null });
  return element("button", { key: letter, ariaPressed: isLog, onclick }, `log ${letter}`);
}

function resetZoomButton(figureName) {
  if (!address.get(`${figureName}.zoom`)) return null;
  const onclick = () => address.change({ [`${figureName}.zoom`]: null });
  return element("button", { key: "zoom", onclick }, "Reset zoom");
}

/** Returns the metric that the address names for a figure if it is offered, or else the first. */
function chosenMetric(figureName, metrics) {
  const metric = address.get(`${figureName}.metric`);
  return metrics.includes(metric) ? metric : metrics[0];
}

function metricMenu(figureName, metrics) {
  if (metrics.length < 2) return null;
  const chosen = chosenMetric(figureName, metrics);
  const options = metrics.map((name) => new Option(name, name, false, name === chosen));
  const onchange = ({ target }) =>
    address.change({ [`${figureName}.metric`]: target.value, [`${figureName}.zoom`]: null });
  return element("select", { ariaLabel: "Metric", onchange }, ...options);
}

/** A note is escaped for plotly, because it may hold a user's text. */
function noteAsText({ text }) {
  const characters = { "&lt;": "<", "&gt;": ">", "&#36;": "$", "&amp;": "&" };
  return asSentence(text.replace(/&(lt|gt|#36|amp);/g, (escape) => characters[escape]));
}

/** Returns what the figure leaves out. The server writes most of these notes into the figure. */
function notesOf(figure, logAxes) {
  const notes = figure.layout.annotations.filter(isNote).map(noteAsText);
  const isLost = (value) => typeof value === "number" && value <= 0;
  for (const letter of logAxes) {
    if (figure.data.some((trace) => trace[letter]?.some(isLost))) {
      notes.push(`The log ${letter} axis leaves out the values that are zero or negative.`);
    }
  }
  return notes;
}

/**
 * Makes a card with one figure. `load(run)` fetches the figure, and `controls(run)` returns the
 * nodes beside the title. `logAxes` holds the letters of the axes that may be put on a log scale.
 */
function plotPanel(app, options) {
  const { name, title, load, controls = () => [], logAxes = "", isHalfWidth } = options;
  const { onClick = (point) => app.openTrial(trialIdOf(point)) } = options;
  const frame = element("div.figure");
  const remark = element("p.soft", { hidden: true });
  const notes = element("p.note");
  const toolbar = element("div.controls");
  let drawnKey = null;

  function listenToGestures() {
    frame.on("plotly_click", (event) => onClick(event.points[0]));
    frame.on("plotly_selected", (event) => app.addToFilter(termsForSelection(event?.points ?? [])));
    frame.on("plotly_relayout", (changes) => recordZoom(frame, name, changes));
    frame.on("plotly_restyle", () => recordHiddenTraces(frame, name));
  }

  async function draw(figure, chosenLogAxes) {
    const settings = [chosenLogAxes, address.get(`${name}.zoom`), address.get(`${name}.hide`)];
    const key = JSON.stringify([figure, settings, document.documentElement.dataset.theme]);
    if (key === drawnKey) return;
    const isFirstDrawing = !frame.on; // Plotly adds this method when it first draws in a frame.
    await plot(frame, figure, name, chosenLogAxes);
    drawnKey = key;
    if (isFirstDrawing) listenToGestures();
  }

  async function update(run) {
    const [figure] = await Promise.all([load(run), loadPlotly()]);
    const letters = [...logAxes];
    const chosenLogAxes = letters.filter((letter) => address.get(`${name}.log`)?.includes(letter));
    const logButtons = letters.map((letter) => logAxisButton(letter, name));
    patch(toolbar, resetZoomButton(name), ...controls(run), ...logButtons);
    const problem = figure.unavailable ?? (figure.data.length ? "" : "there is nothing to show");
    frame.hidden = Boolean(problem);
    remark.hidden = !problem;
    patch(remark, problem && asSentence(problem));
    patch(notes, figure.layout ? notesOf(figure, chosenLogAxes).join(" ") : "");
    if (!problem && frame.isConnected) await draw(figure, chosenLogAxes);
  }

  const body = element("div", {}, frame, remark, notes);
  const node = card(title, body, { isHalfWidth, controls: [toolbar] });
  node.id = name;
  return { nodes: [node], update };
}

/** Makes the panel of one of the server's views. `view` holds its title and possible log axes. */
function figurePanel(app, name, view, { isHalfWidth = false } = {}) {
  function load(run) {
    const metric = chosenMetric(name, run.views[name].metrics) ?? "";
    return app.fetchData(`view/${name}`, { metric });
  }

  function controls(run) {
    const canFilter = app.isLive && VIEWS_THAT_FILTER.includes(name);
    return [
      filterMark(app, run),
      canFilter ? element("span", {}, "Drag over dots to filter") : null,
      metricMenu(name, run.views[name].metrics),
    ];
  }

  const { title, logAxes } = view;
  return plotPanel(app, { name, title, load, controls, logAxes, isHalfWidth });
}
