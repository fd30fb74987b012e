// The page of one trial.
"use strict";

const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/** Makes a table from rows that each hold a name and a value. */
function pairsTable(rows) {
  const makeRow = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  return element("table.pairs", {}, ...rows.map(makeRow));
}

/** Returns text as a terminal shows it: with no colour codes, and a progress bar's last state. */
function asPrinted(text) {
  const lines = text.replace(TERMINAL_CODES, "").split(/\r?\n/);
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

/** A card that is hidden while it has no data, and is redrawn only when its data changes. */
class Section {
  constructor(title, { isHalfWidth = false } = {}) {
    this.body = element("div");
    this.node = card(title, this.body, { isHalfWidth });
    this.node.hidden = true;
    this.drawnData = null;
  }

  /** Calls `draw` with the card's body, unless that would only destroy the user's selected text. */
  show(data, draw) {
    this.node.hidden = !data || data.length === 0;
    const serialized = JSON.stringify(data);
    if (this.node.hidden || serialized === this.drawnData) return;
    this.drawnData = serialized;
    return draw(this.body);
  }

  /** Shows `data` as a table. `makePair` turns one item into a name and a value. */
  showPairs(data, makePair = (item) => item) {
    this.show(data, (body) => body.replaceChildren(pairsTable(data.map(makePair))));
  }
}

function resultRows(app, trial) {
  if (trial.unavailable) return [[asSentence(trial.unavailable)]];
  const rows = [["status", statusBadge(trial.status)]];
  if (trial.reason) rows.push(["why", trial.reason]);
  if (trial.inexact) rows.push([inexactMark(trial.inexact), trial.inexact]);
  if (trial.outdated) rows.push([outdatedMark(true), `revision ${trial.revisions.join(" and ")}`]);
  for (const [name, value] of Object.entries(trial.scores)) rows.push([name, String(value)]);
  if (trial.partial) rows.push(["partial", "it did not get to its end, so it cannot win"]);
  if (trial.repeats > 1) rows.push([`mean of ${trial.repeats} repeats`, String(trial.mean)]);
  if (trial.standard_error != null) rows.push(["standard error", String(trial.standard_error)]);
  if (trial.score != null && !trial.feasible) rows.push(["constraints", "not met"]);
  rows.push(["step", String(trial.step)]);
  if (trial.parent != null) {
    rows.push(["parent", app.trialLink(trial.parent, `trial ${trial.parent}`)]);
  }
  return rows;
}

/** `otherStep` is null unless the value is from another step than the trial's score. */
function metricPair([name, value, otherStep]) {
  if (otherStep != null) return [name, `${formatValue(value)} (step ${otherStep})`];
  if (name === "timestamp") return [name, new Date(1000 * value).toLocaleString()];
  return [name, formatValue(value)];
}

function decisionPair([step, action, reason]) {
  return [`${action}, at step ${step}`, reason];
}

function trialPanel(app, id) {
  const sections = {
    result: new Section(`Trial ${id}`, { isHalfWidth: true }),
    config: new Section("Configuration", { isHalfWidth: true }),
    error: new Section("Error"),
    figure: new Section("Learning curves"),
    metrics: new Section("Metrics at its score", { isHalfWidth: true }),
    decisions: new Section("Decisions", { isHalfWidth: true }),
    notes: new Section("Notes", { isHalfWidth: true }),
    files: new Section("Files", { isHalfWidth: true }),
    log: new Section("Log"),
  };
  const frame = element("div.figure");
  const logView = element("pre");

  /** The view follows a growing log, unless the user has scrolled up. */
  function drawLog(body, trial) {
    const isAtTheEnd = logView.scrollTop + logView.clientHeight >= logView.scrollHeight - 4;
    const notice = trial.isLogCut ? "[budwood log has the beginning]\n" : "";
    logView.textContent = notice + asPrinted(trial.log);
    if (!logView.isConnected) body.append(logView);
    if (isAtTheEnd) logView.scrollTop = logView.scrollHeight;
  }

  async function update() {
    const trial = await app.fetchData(`trial/${id}`);
    const rows = resultRows(app, trial);
    // The status is listed apart, because JSON cannot see it inside its badge.
    sections.result.show([rows, trial.status], (body) => body.replaceChildren(pairsTable(rows)));
    sections.config.showPairs(trial.config);
    sections.error.show(trial.error, (body) => {
      body.replaceChildren(element("pre.error", {}, asPrinted(trial.error)));
    });
    sections.metrics.showPairs(trial.metrics, metricPair);
    sections.decisions.showPairs(trial.decisions, decisionPair);
    sections.notes.showPairs(trial.notes);
    sections.files.showPairs(trial.files, (name) => [name]);
    sections.log.show(trial.log, (body) => drawLog(body, trial));
    await sections.figure.show(trial.figure, (body) => {
      body.append(frame);
      return plot(frame, trial.figure, "trial");
    });
  }

  return { nodes: Object.values(sections).map((section) => section.node), update };
}
