// Building the page. Values only ever go in as text nodes, so none is read as markup.
"use strict";

function element(kind, properties = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.filter((child) => child != null));
  return made;
}

function card(title, body, { half = false, controls = [] } = {}) {
  const head = element("div.head", {}, element("h2", {}, title), ...controls);
  return element(half ? "section.card.half" : "section.card", {}, head, body);
}

function shown(value) {
  if (value == null) return "";
  if (typeof value === "object") return JSON.stringify(value);
  if (typeof value !== "number" || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e7 ? value.toExponential(2) : String(Number(value.toPrecision(5)));
}

const counted = (number) => number.toLocaleString("en");
const statusOf = (status) => element(`span.status.${status}`, {}, status);
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
const withoutPrefix = (column) => column.replace(/^config\./, "");
