// Helpers for building the page and formatting values.
// A user's values only ever go in as text nodes, so that none is read as markup.
"use strict";

const NO_VALUE = "–";

function byId(id) {
  return document.getElementById(id);
}

/** Makes an element from a selector such as "div.card". Null children are left out. */
function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  Object.assign(node, properties);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child != null));
  return node;
}

/** Makes a box with a title. `controls` go beside the title. */
function card(title, body, { isHalfWidth = false, controls = [] } = {}) {
  const head = element("div.head", {}, element("h2", {}, title), ...controls);
  return element(isHalfWidth ? "section.card.half" : "section.card", {}, head, body);
}

function statusBadge(status) {
  return element(`span.status.${status}`, {}, status);
}

/** Makes the mark of a trial that is inexact for this reason, or null if there is no reason. */
function inexactMark(reason) {
  return reason ? element("span.mark", { title: reason }, "inexact") : null;
}

/** Makes the mark of a trial that ran other code or data than the run has now, or else null. */
function outdatedMark(isOutdated) {
  const title = "It ran other code or data than the run's latest call";
  return isOutdated ? element("span.mark", { title }, "outdated") : null;
}

/** Returns a value as short text. Numbers keep about five digits, and whole numbers keep all. */
function formatValue(value) {
  if (value == null) return NO_VALUE;
  if (typeof value === "object") return JSON.stringify(value);
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return String(value);
  if (size < 1e-3 || size >= 1e7) return value.toExponential(2);
  return String(Number(value.toPrecision(5)));
}

/** Returns a value as a node. NaN and infinity stand out, and a missing value stands back. */
function valueNode(value, suffix = "") {
  const text = formatValue(value) + suffix;
  if (value == null) return element("span.missing", {}, text);
  const isNotFinite = typeof value === "number" && !Number.isFinite(value);
  return isNotFinite ? element("span.not-finite", {}, text) : text;
}

function shareOfTrials(run) {
  return `${formatCount(run.matching)} of ${formatCount(sumOfValues(run.trials))} trials`;
}

/** Makes the mark of a card that shows only the trials that pass the filter, or else null. */
function filterMark(app, run) {
  if (!app.where) return null;
  const properties = { key: "filter", title: app.where };
  return element("span.filtered", properties, `Filtered: ${shareOfTrials(run)}`);
}

function formatCount(count) {
  return count.toLocaleString("en");
}

/** Turns one of the server's messages, which are in lower case, into a sentence. */
function asSentence(message) {
  return `${message[0].toUpperCase()}${message.slice(1)}.`;
}

function sumOfValues(object) {
  return Object.values(object).reduce((total, value) => total + value, 0);
}
