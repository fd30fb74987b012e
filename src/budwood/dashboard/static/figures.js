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
const VIEWS_THAT_FILTER = ["parallel", "parameters"];

/** The user's metric and log axes for each view. The settings last across changes of tab. */
const figureSettings = {};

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

/** Draws a figure in `frame`. The user's zoom lasts for as long as `subject` stays the same. */
async function plot(frame, figure, subject, logAxes = "") {
  await loadPlotly();
  const layout = structuredClone(figure.layout);
  applyTheme(layout, frame);
  applyLogAxes(layout, logAxes);
  if (layout.grid && frame.clientWidth < NARROW_PIXELS) stackSubplots(layout);
  layout.uirevision = subject + logAxes;
  layout.selectionrevision = Math.random(); // A new value clears the box that the user dragged.
  frame.style.height = `${layout.height}px`;
  await Plotly.react(frame, figure.data, layout, PLOT_OPTIONS);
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

function logAxisButton(letter, settings, onChange) {
  const isLog = () => settings.logAxes.includes(letter);
  const button = element("button", { ariaPressed: isLog() }, `log ${letter}`);
  button.onclick = () => {
    settings.logAxes = isLog() ? settings.logAxes.replace(letter, "") : settings.logAxes + letter;
    button.ariaPressed = isLog();
    onChange();
  };
  return button;
}

function metricMenu(metrics, settings, onChange) {
  const options = metrics.map((name) => new Option(name, name, false, name === settings.metric));
  const menu = element("select", { ariaLabel: "Metric" }, ...options);
  menu.onchange = () => {
    settings.metric = menu.value;
    onChange();
  };
  return menu;
}

/** Makes the panel of one view. `view` holds its title, its metrics and its possible log axes. */
function figurePanel(app, viewName, view, isHalfWidth) {
  figureSettings[viewName] ??= { logAxes: "" };
  const settings = figureSettings[viewName];
  if (!view.metrics.includes(settings.metric)) settings.metric = view.metrics[0];
  const frame = element("div.figure");
  const remark = element("p.soft", { hidden: true });
  let figure = null;

  async function draw() {
    if (!figure?.data) return;
    const isFirstDrawing = !frame.on; // Plotly adds this method when it first draws in a frame.
    await plot(frame, figure, `${settings.metric} ${app.where}`, settings.logAxes);
    if (isFirstDrawing) {
      frame.on("plotly_click", (event) => app.openTrial(trialIdOf(event.points[0])));
      frame.on("plotly_selected", (event) =>
        app.addToFilter(termsForSelection(event?.points ?? [])),
      );
    }
  }

  async function update() {
    const request = app.fetchData(`view/${viewName}`, settings.metric ?? "");
    [figure] = await Promise.all([request, loadPlotly()]);
    const problem = figure.unavailable ?? (figure.data.length ? "" : "nothing to show");
    frame.hidden = Boolean(problem);
    remark.hidden = !problem;
    if (problem) {
      remark.textContent = asSentence(problem);
    } else if (frame.isConnected) {
      await draw();
    }
  }

  const controls = [];
  if (app.isLive && VIEWS_THAT_FILTER.includes(viewName)) {
    controls.push(element("span", {}, "Drag over dots to filter"));
  }
  if (view.metrics.length > 1) {
    controls.push(metricMenu(view.metrics, settings, () => app.redraw()));
  }
  for (const letter of view.logAxes) {
    controls.push(logAxisButton(letter, settings, draw));
  }
  const node = card(view.title, element("div", {}, frame, remark), { isHalfWidth, controls });
  node.id = viewName;
  return { nodes: [node], update };
}
