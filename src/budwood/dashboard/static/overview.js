// The cards at the top of the overview: the best score, and the counts of trials, steps and time.
"use strict";

function formatDuration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function factCard(title, value, ...details) {
  return element(
    "div.card",
    { key: title },
    element("span.soft", {}, title),
    element("b", {}, value),
    element("span.soft", {}, ...details),
  );
}

/** Returns a mean with its standard error as text, or else the plain score. `trial` may be null. */
function scoreWithError(trial) {
  const score = trial?.mean ?? trial?.score;
  if (trial?.standard_error == null) return score;
  return `${formatValue(score)} ± ${Number(trial.standard_error.toPrecision(2))}`;
}

/** Returns the card of the best score, or null if the run has no objective. */
function bestScoreCard(app, run) {
  const { best } = run;
  // JavaScript reorders keys that look like numbers, so the first objective is found by its value.
  const isFirstObjective = (metric) => best?.score == null || best.scores[metric] === best.score;
  const metric = Object.keys(run.objectives).find(isFirstObjective);
  if (!metric) return null;
  const extreme = run.objectives[metric] === "minimize" ? "Lowest" : "Highest";
  const where = best?.repeats > 1 ? `mean of ${best.repeats} repeats` : `at step ${best?.step}`;
  const link = best ? app.trialLink(best.id, `trial ${best.id}, ${where}`) : null;
  const score = formatValue(scoreWithError(best) ?? "No score");
  const marks = [inexactMark(best?.inexact), outdatedMark(best?.outdated)];
  return factCard(`${extreme} ${metric}`, score, link, ...marks);
}

function countsByStatus(run) {
  const counts = Object.entries(run.trials);
  return counts.map(([status, count]) => `${formatCount(count)} ${status}`).join(", ");
}

function trialsCard(run) {
  return factCard("Trials", formatCount(sumOfValues(run.trials)), countsByStatus(run));
}

function stepsCard(run) {
  const trialCount = sumOfValues(run.trials);
  const average = trialCount > 1 ? `${(run.steps / trialCount).toFixed(1)} a trial` : "";
  return factCard("Steps", formatCount(run.steps), average);
}

function timeCard(run) {
  const workerSeconds = sumOfValues(run.timeSpent);
  let detail = "";
  if (workerSeconds) {
    const percent = Math.round((100 * run.timeSpent.training) / workerSeconds);
    detail = `${percent}% of the workers' time is training`;
  }
  return factCard("Time", formatDuration(run.seconds), detail);
}

/** Returns the card that says that the ranking has outdated scores, or null if it has none. */
function revisionCard(run) {
  if (!run.warning) return null;
  return factCard("Revision", String(run.revision), asSentence(run.warning));
}

function findingCard(finding) {
  return element("div.card.finding", {}, element("span.soft", {}, "Worth knowing"), finding);
}

function factsPanel(app) {
  const node = element("div.facts");

  function update(run) {
    const cards = [bestScoreCard(app, run), trialsCard(run), stepsCard(run), timeCard(run)];
    cards.push(revisionCard(run), ...run.findings.map(findingCard));
    const scope = "These cards describe the whole run, and not only the filtered trials.";
    patch(node, app.where ? element("p.note", {}, scope) : null, ...cards);
  }

  return { nodes: [node], update };
}
