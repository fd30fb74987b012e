// The front page of a single training job: its facts, what has happened to it, and its checkpoints.
"use strict";

const EVENTS_PER_PAGE = 20;
const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), BYTE_UNITS.length - 1);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${BYTE_UNITS[power]}`;
}

function jobStatusCard(app, job) {
  const link = app.trialLink(job.id, "Configuration, log and files");
  const reason = job.reason && element("span.soft", {}, asSentence(job.reason));
  return factCard("Status", statusBadge(job.status), reason, link, inexactMark(job.inexact));
}

function jobStepsCard(run, job) {
  const ofLast = job.lastStep == null ? "" : ` of ${formatCount(job.lastStep)}`;
  let rate = "";
  if (run.steps > 0 && job.secondsOfRunning > 0) {
    rate = `${Number((run.steps / job.secondsOfRunning).toPrecision(3))} a second on average`;
  }
  return factCard("Steps", `${formatCount(job.step)}${ofLast}`, rate);
}

function jobWorkersCard(run, job) {
  const [least, most] = job.workerRange;
  const range = least === most ? String(most) : `${least} to ${most}`;
  if (!run.running) return factCard("Workers", range, "as the last call asked for");
  return factCard("Workers", String(job.workersNow), `at work now, of ${range}`);
}

function jobFaultsCard(job) {
  const count = (kind) => job.events.filter((event) => event.kind === kind).length;
  const restarts = count("restart");
  const detail = `${formatCount(restarts)} ${restarts === 1 ? "restart" : "restarts"}`;
  return factCard("Faults", formatCount(count("fault")), detail);
}

function jobFacts(app, run, job) {
  return [
    jobStatusCard(app, job),
    bestScoreCard(app, run),
    jobStepsCard(run, job),
    jobWorkersCard(run, job),
    jobFaultsCard(job),
    timeCard(run),
    revisionCard(run),
    ...run.findings.map(findingCard),
  ];
}

/** Returns one page of a list that may be long, newest first, with the controls of its pager. */
function pagedRows(name, rows) {
  const { start, end, controls } = pager(name, rows.length, EVENTS_PER_PAGE);
  const table = pairsTable(rows.toReversed().slice(start, end));
  return [table, controls.length > 0 ? element("div.controls", {}, ...controls) : null];
}

function eventRow({ seconds, kind, text }) {
  return [formatDuration(seconds), element(`span.event.${kind}`, {}, asSentence(text))];
}

function causeRow([step, , reason]) {
  return [`at step ${step}`, reason];
}

function checkpointRow({ step, bytes, remarks, place }) {
  const facts = [...(bytes == null ? [] : [formatBytes(bytes)]), ...remarks].join(", ");
  return [`step ${step}`, element("div", {}, facts, element("div.soft", {}, pathNode(place)))];
}

function jobCheckpointNodes(app, job) {
  if (job.checkpoints.length === 0) return [element("p.soft", {}, "The job has no checkpoint.")];
  const link = app.trialLink(job.id, "How to load one");
  return [
    ...pagedRows("checkpoints", job.checkpoints.map(checkpointRow)),
    element("p.note", {}, "These are the checkpoints that are kept. ", link),
  ];
}

function jobFactsPanel(app) {
  const facts = element("div.facts.job");
  const error = new Section("Error");

  async function update(run) {
    const job = await app.fetchData("job");
    if (job.unavailable) {
      patch(facts, element("p.soft", {}, asSentence(job.unavailable)));
      return;
    }
    patch(facts, ...jobFacts(app, run, job));
    error.show(job.error && element("pre.error", {}, asPrinted(job.error)));
  }

  return { nodes: [facts, error.node], update };
}

function jobHistoryPanel(app) {
  const events = new Section("Starts, faults and restarts", { isHalfWidth: true });
  const checkpoints = new Section("Checkpoints", { isHalfWidth: true });
  const causes = new Section("What caused the faults");
  events.node.id = "events";
  checkpoints.node.id = "checkpoints";

  async function update() {
    const job = await app.fetchData("job");
    if (job.unavailable) return;
    events.show(...pagedRows("events", job.events.map(eventRow)));
    checkpoints.show(...jobCheckpointNodes(app, job));
    causes.show(...pagedRows("causes", job.causes.map(causeRow)));
  }

  return { nodes: [events.node, checkpoints.node, causes.node], update };
}
