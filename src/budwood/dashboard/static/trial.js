// The page of one trial.
"use strict";

function pairs(rows) {
  const line = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  return element("table.pairs", {}, ...rows.map(line));
}

// As a terminal would show it: with no colour codes, and only the last state of a progress bar.
function asPrinted(log) {
  return log.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split(/\r?\n/)
    .map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

function trialPanel(app, id) {
  const part = (title, half) => card(title, element("div"), { half });
  const parts = {
    result: part(`Trial ${id}`, true), config: part("Configuration", true), error: part("Error"),
    figure: part("Learning curves"), metrics: part("Metrics at its score", true),
    decisions: part("Decisions", true), log: part("Log"),
  };
  const [frame, log] = [element("div.figure"), element("pre")];
  const drawn = {};

  // Only what has changed, so that a selection of text lasts.
  function fill(name, value, make) {
    parts[name].hidden = !value || value.length === 0;
    if (parts[name].hidden || drawn[name] === JSON.stringify(value)) return;
    drawn[name] = JSON.stringify(value);
    return make(parts[name].lastChild);
  }

  async function update() {
    const trial = await app.ask(`trial/${id}`);
    const facts = trial.unavailable ? [[sentence(trial.unavailable)]] : [
      ["status", statusOf(trial.status)],
      ...(trial.reason ? [["why", trial.reason]] : []),
      ...Object.entries(trial.scores).map(([name, value]) => [name, String(value)]),
      ...(trial.score != null && !trial.feasible ? [["constraints", "not met"]] : []),
      ["step", String(trial.step)],
      ...(trial.parent == null ? [] : [["parent", element("a", { href: app.link(`trial/${trial.parent}`) }, `trial ${trial.parent}`)]]),
    ];
    fill("result", [facts, trial.status], (body) => body.replaceChildren(pairs(facts)));
    fill("config", trial.config, (body) => body.replaceChildren(pairs(trial.config)));
    fill("error", trial.error, (body) => body.replaceChildren(element("pre.error", {}, asPrinted(trial.error))));
    fill("metrics", trial.metrics, (body) => {
      const value = (name, own) => (name === "timestamp" ? new Date(1000 * own).toLocaleString() : shown(own));
      body.replaceChildren(pairs(trial.metrics.map(([name, own]) => [name, value(name, own)])));
    });
    fill("decisions", trial.decisions, (body) =>
      body.replaceChildren(pairs(trial.decisions.map(([step, action, why]) => [`${action}, at step ${step}`, why]))));
    fill("log", trial.log, (body) => {
      const isAtTheEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
      log.textContent = (trial.isLogCut ? "[budwood log has the beginning]\n" : "") + asPrinted(trial.log);
      if (!log.isConnected) body.append(log);
      if (isAtTheEnd) log.scrollTop = log.scrollHeight;
    });
    await fill("figure", trial.figure, (body) => (body.append(frame), plot(frame, trial.figure, "trial")));
  }

  for (const one of Object.values(parts)) one.hidden = true;
  return { nodes: Object.values(parts), update };
}
