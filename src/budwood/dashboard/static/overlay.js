// One figure with the same metric of several trials. The curves are taken from the figures of the
// trials' own pages, so a report can overlay any of its trials with no further data.
"use strict";

/** Returns the traces and the axes of one metric's subplot, or null if a report lacks them. */
async function fetchCurve(app, trial, metric) {
  const index = trial.curveMetrics.indexOf(metric);
  if (index === -1) return null;
  const page = Math.floor(index / trial.curvesPerPage) + 1;
  const { data, layout } = await app.fetchData(`trial/${trial.id}/curves`, { page });
  if (!data) return null;
  const subplot = (index % trial.curvesPerPage) + 1;
  const suffix = subplot > 1 ? subplot : ""; // Plotly's axes are x, x2, x3 and so on.
  const traces = data.filter((trace) => trace.yaxis === `y${suffix}`);
  return { trial, traces, layout, yaxis: layout[`yaxis${suffix}`] };
}

/** Returns a curve's line, and its crosses for NaN, on the first axes and in its trial's colour. */
function tracesInColour({ trial, traces }) {
  return traces.map((trace) => {
    const name = trace.line ? `trial ${trial.id}` : `trial ${trial.id}: ${trace.name}`;
    const moved = { ...trace, xaxis: "x", yaxis: "y", name, legendgroup: name, showlegend: true };
    const part = trace.line ? "line" : "marker";
    return { ...moved, [part]: { ...trace[part], color: trial.colour } };
  });
}

/** Returns a layout with one plot, in the style of the curves' own figures. */
function overlayLayout(curves, furtherNotes) {
  const isOfOnePlot = ([key]) => key !== "grid" && !AXIS_NAME.test(key);
  const common = Object.fromEntries(Object.entries(curves[0].layout).filter(isOfOnePlot));
  const notes = curves.flatMap((curve) => curve.layout.annotations.map(({ text }) => text));
  const longest = curves.reduce((a, b) => (b.trial.stepsDone > a.trial.stepsDone ? b : a));
  const showticklabels = curves.some((curve) => curve.yaxis.showticklabels);
  return {
    ...common,
    height: 400,
    showlegend: true,
    legend: { ...common.legend, traceorder: "normal" },
    annotations: [...new Set(notes), ...furtherNotes].map((text) => ({ name: "note", text })),
    xaxis: longest.layout.xaxis,
    yaxis: { ...longest.yaxis, showticklabels },
  };
}

/** Each trial is the data of its page, together with its `colour`. */
async function overlaidCurves(app, trials, metric) {
  const answers = await Promise.all(trials.map((trial) => fetchCurve(app, trial, metric)));
  const curves = answers.filter(Boolean);
  if (curves.length === 0) return { unavailable: "there are no curves of these trials" };
  const lacking = trials.filter((_, index) => answers[index] == null);
  const notes = lacking.map((trial) => `there is no such curve of trial ${trial.id}`);
  return { data: curves.flatMap(tracesInColour), layout: overlayLayout(curves, notes) };
}
