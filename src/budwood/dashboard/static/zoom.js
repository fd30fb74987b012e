// Keeping a figure's zoom, and the traces that the user has hidden, in the address.
"use strict";

const AXIS_NAME = /^[xy]axis\d*$/;
/** Stands for the range that holds every point, which a double click asks for. */
const WHOLE_RANGE = "all";

/** Reads a setting such as "xaxis_0_5 yaxis_all", and returns each axis's bounds as texts. */
function readZoom(figureName) {
  const parts = (address.get(`${figureName}.zoom`) ?? "").split(" ").filter(Boolean);
  return new Map(parts.map((part) => part.split("_")).map(([axis, ...bounds]) => [axis, bounds]));
}

function applyZoom(layout, figureName) {
  const zoom = readZoom(figureName);
  for (const [name, axis] of Object.entries(layout)) {
    if (!AXIS_NAME.test(name)) continue;
    const bounds = zoom.get(name) ?? [];
    const range = bounds.map(Number);
    if (bounds[0] === WHOLE_RANGE) {
      delete axis.range;
    } else if (range.length === 2 && range.every(Number.isFinite)) {
      axis.range = range;
      axis.autorange = false;
    }
    // With a new value here, plotly forgets the user's own zoom, so that the address decides.
    axis.uirevision = Math.random();
  }
}

/** `changes` is what plotly tells of a gesture, with keys such as "xaxis.range[0]". */
function recordZoom(frame, figureName, changes) {
  const zoom = readZoom(figureName);
  for (const key of Object.keys(changes)) {
    const [axis, attribute] = splitOnce(key, ".");
    if (!AXIS_NAME.test(axis)) continue;
    if (attribute === "autorange") zoom.set(axis, [WHOLE_RANGE]);
    if (attribute.startsWith("range")) zoom.set(axis, frame.layout[axis].range);
  }
  const parts = [...zoom].map(([axis, bounds]) => [axis, ...bounds].join("_"));
  address.change({ [`${figureName}.zoom`]: parts.join(" ") });
}

function applyHiddenTraces(traces, layout, figureName) {
  const hidden = address.get(`${figureName}.hide`)?.split("\n") ?? [];
  for (const trace of traces) {
    if (hidden.includes(trace.name)) trace.visible = "legendonly";
  }
  layout.legend = { ...layout.legend, uirevision: Math.random() };
}

function recordHiddenTraces(frame, figureName) {
  const hidden = frame.data.filter((trace) => trace.visible === "legendonly");
  const names = new Set(hidden.map((trace) => trace.name));
  address.change({ [`${figureName}.hide`]: [...names].join("\n") });
}
