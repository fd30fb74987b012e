// The panel of two parameters against the score, with a menu for each of its axes.
"use strict";

/** Returns the two parameters that the address names, or else the first ones. */
function chosenPair(parameters) {
  const x = parameters.find((name) => name === address.get("pair.x")) ?? parameters[0];
  const others = parameters.filter((name) => name !== x);
  const y = others.find((name) => name === address.get("pair.y")) ?? others[0];
  return { x, y };
}

function parameterMenu(letter, parameters) {
  const pair = chosenPair(parameters);
  const otherLetter = letter === "x" ? "y" : "x";

  function onchange({ target }) {
    // To choose the parameter of the other axis is to swap the axes.
    const other = target.value === pair[otherLetter] ? pair[letter] : pair[otherLetter];
    const axes = { [`pair.${letter}`]: target.value, [`pair.${otherLetter}`]: other };
    address.change({ ...axes, "pair.zoom": null });
  }

  const options = parameters.map((name) => new Option(name, name, false, name === pair[letter]));
  const menu = element("select", { ariaLabel: `Parameter on ${letter}`, onchange }, ...options);
  return element("label", { key: letter }, element("span", {}, `${letter} `), menu);
}

function withSwappedAxes(figure) {
  if (figure.unavailable) return figure;
  const { data, layout } = figure;
  return {
    data: data.map((trace) => ({ ...trace, x: trace.y, y: trace.x })),
    layout: { ...layout, xaxis: layout.yaxis, yaxis: layout.xaxis },
  };
}

function pairPanel(app) {
  /** A report holds each pair in one order only, so the page always asks for that order. */
  async function load({ parameters, views }) {
    const metric = chosenMetric("pair", views.pair.metrics);
    const { x, y } = chosenPair(parameters);
    const isInOrder = parameters.indexOf(x) < parameters.indexOf(y);
    if (isInOrder) return app.fetchData("view/pair", { metric, x, y });
    return withSwappedAxes(await app.fetchData("view/pair", { metric, x: y, y: x }));
  }

  function controls(run) {
    return [
      filterMark(app, run),
      parameterMenu("x", run.parameters),
      parameterMenu("y", run.parameters),
      metricMenu("pair", run.views.pair.metrics),
    ];
  }

  const title = "Two parameters against the score";
  return plotPanel(app, { name: "pair", title, load, controls });
}
