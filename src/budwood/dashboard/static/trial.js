// The page of one trial.
"use strict";

/** Makes a table from rows that each begin with a name. It is null if there are no rows. */
function pairsTable(rows, headings = null) {
  if (!rows?.length) return null;
  const makeRow = (tag, cells) => {
    const nodes = cells.map((cell) => element(tag, {}, cell));
    return element("tr", { key: nodes[0].textContent }, ...nodes);
  };
  const head = headings && makeRow("th", headings);
  return element("table.pairs", {}, head, ...rows.map((cells) => makeRow("td", cells)));
}

/** A card that is hidden while it has no content. */
class Section {
  constructor(title, { isHalfWidth = false } = {}) {
    this.body = element("div");
    this.node = card(title, this.body, { isHalfWidth });
    this.node.hidden = true;
  }

  show(...nodes) {
    this.node.hidden = nodes.every((node) => node == null);
    patch(this.body, ...nodes);
  }
}

function resultRows(app, trial) {
  const rows = [["status", statusBadge(trial.status)]];
  if (trial.reason) rows.push(["why", trial.reason]);
  if (trial.inexact) rows.push([inexactMark(trial.inexact), trial.inexact]);
  if (trial.outdated) rows.push([outdatedMark(true), `revision ${trial.revisions.join(" and ")}`]);
  for (const [name, value] of Object.entries(trial.scores)) rows.push([name, String(value)]);
  if (trial.partial) rows.push(["partial", "it did not get to its end, so it cannot win"]);
  if (trial.repeats > 1) rows.push([`mean of ${trial.repeats} repeats`, String(trial.mean)]);
  if (trial.standard_error != null) rows.push(["standard error", String(trial.standard_error)]);
  if (trial.score != null && !trial.feasible) rows.push(["constraints", "not met"]);
  const isEarlier = trial.step < trial.stepsDone;
  rows.push(["step", isEarlier ? `${trial.step} of ${trial.stepsDone}` : String(trial.step)]);
  if (trial.parent != null) {
    rows.push(["parent", app.trialLink(trial.parent, `trial ${trial.parent}`)]);
  }
  return rows;
}

/** `otherStep` is null unless the value is from another step than its column's. */
function metricNode(name, value, otherStep) {
  if (name === "timestamp") return new Date(1000 * value).toLocaleString();
  return valueNode(value, otherStep == null ? "" : ` (step ${otherStep})`);
}

/** The latest values get a column if the trial went on after its score, and may have diverged. */
function metricsTable(trial) {
  const rows = trial.metrics.map(([name, ...value]) => [name, metricNode(name, ...value)]);
  if (trial.latestMetrics.length === 0) return pairsTable(rows);
  const latest = new Map(trial.latestMetrics.map(([name, ...value]) => [name, value]));
  for (const row of rows) {
    const [name] = row;
    row.push(metricNode(name, ...(latest.get(name) ?? [])));
  }
  return pairsTable(rows, ["", "at the score", `at step ${trial.stepsDone}`]);
}

function decisionRow([step, action, reason]) {
  return [`${action}, at step ${step}`, reason];
}

function pathNode(path) {
  return element("code", {}, path);
}

function copyButton(text) {
  async function onclick({ target }) {
    // Where the browser refuses the clipboard, the selection lets the user copy by hand.
    getSelection().selectAllChildren(target.parentNode.querySelector("pre"));
    await navigator.clipboard?.writeText(text).catch(() => {});
  }
  return element("button", { onclick }, "Copy");
}

function checkpointNodes({ places, remarks, snippet }) {
  return [
    pairsTable(places.map(([name, path]) => [name, pathNode(path)])),
    ...remarks.map((remark) => element("p", {}, asSentence(remark))),
    snippet && element("div.snippet", {}, element("pre", {}, snippet), copyButton(snippet)),
  ];
}

function fileNodes({ folder, files, hasMoreFiles }) {
  const list = element("ul.files", {}, ...files.map((name) => element("li", { key: name }, name)));
  let note = "";
  if (files.length === 0) note = "The trial has written no files to bw.context().dir.";
  if (hasMoreFiles) note = `These are the first ${files.length} files. The folder has more.`;
  return [pairsTable([["folder", pathNode(folder)]]), list, element("p.note", {}, note)];
}

/** Makes the panel of the learning curves. `currentPager` returns the state of its pager. */
function trialCurvesPanel(app, id, currentPager) {
  return plotPanel(app, {
    name: `trial${id}`,
    title: "Learning curves",
    load: () => app.fetchData(`trial/${id}/curves`, { page: currentPager().number }),
    controls: () => currentPager().controls,
    logAxes: "y",
  });
}

function trialPanel(app, id) {
  const half = { isHalfWidth: true };
  const result = new Section(`Trial ${id}`, half);
  const config = new Section("Configuration", half);
  const error = new Section("Error");
  const checkpoint = new Section("Checkpoint");
  const metrics = new Section("Metrics", half);
  const decisions = new Section("Decisions", half);
  const notes = new Section("Notes", half);
  const files = new Section("Files", half);
  const log = logCard();
  let curvesPager = null;
  const curves = trialCurvesPanel(app, id, () => curvesPager);
  const [curvesCard] = curves.nodes;
  curvesCard.hidden = true;

  async function update(run) {
    const trial = await app.fetchData(`trial/${id}`);
    if (trial.unavailable) {
      result.show(element("p.soft", {}, run.noteOnPages ?? asSentence(trial.unavailable)));
      return;
    }
    result.show(pairsTable(resultRows(app, trial)));
    config.show(pairsTable(trial.config));
    error.show(trial.error && element("pre.error", {}, asPrinted(trial.error)));
    checkpoint.show(...checkpointNodes(trial.checkpoint));
    metrics.show(metricsTable(trial));
    decisions.show(pairsTable(trial.decisions.map(decisionRow)));
    notes.show(pairsTable(trial.notes));
    files.show(...fileNodes(trial));
    log.show(trial);
    curvesPager = pager(`trial${id}`, trial.curveMetrics.length, trial.curvesPerPage);
    curvesCard.hidden = trial.stepsDone < 2 || trial.curveMetrics.length === 0;
    if (!curvesCard.hidden) await curves.update(run);
  }

  const above = [result, config, error].map((section) => section.node);
  const below = [checkpoint, metrics, decisions, notes, files, log].map((section) => section.node);
  return { nodes: [...above, curvesCard, ...below], update };
}
