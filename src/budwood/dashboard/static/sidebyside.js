// A table with a column for each trial or run, in which the values that differ stand out.
"use strict";

const LEAST_COLUMN_PIXELS = 115;

/** Makes a column's heading, with a swatch in the colour of the column's curves. */
function colouredHeading(colour, ...content) {
  const swatch = element("span.swatch");
  swatch.style.background = colour;
  return element("span", {}, swatch, ...content);
}

/** Turns each column's list of [name, value] into rows of a name and the value of each column. */
function rowsByName(pairsOfColumns) {
  const columns = pairsOfColumns.map((pairs) => new Map(pairs));
  const names = new Set(columns.flatMap((column) => [...column.keys()]));
  return [...names].map((name) => [name, ...columns.map((column) => column.get(name))]);
}

/** A configuration comes as text. Its long fractions become numbers again, to be shown shorter. */
function withShortNumbers(pairs) {
  const isLongFraction = (text) => /^-?\d+\.\d{7,}(e[+-]\d+)?$/.test(text);
  return pairs.map(([name, text]) => [name, isLongFraction(text) ? Number(text) : text]);
}

/** A value may be a node, which is compared by its text. */
function countDistinct(values) {
  return new Set(values.map((value) => (value instanceof Node ? value.textContent : value))).size;
}

function sideBySideRow(title, [name, ...values]) {
  const distinctCount = countDistinct(values.map((value) => value ?? null));
  // Numbers that differ only in their last digits are shown in full, so that they do not look equal.
  const needsAllDigits = countDistinct(values.map(formatValue)) < distinctCount;
  const cells = values.map((value) => {
    if (value instanceof Node) return element("td", {}, value);
    const content = needsAllDigits && value != null ? String(value) : valueNode(value);
    return element("td", { title: String(value ?? "No value") }, content);
  });
  const selector = distinctCount > 1 ? "tr.differs" : "tr";
  return element(selector, { key: `${title} ${name}` }, element("th", {}, name), ...cells);
}

/** `sections` holds each section's rows by its title. A section with no rows is left out. */
function sideBySideTable(headings, sections, showsOnlyDifferences) {
  const bodies = Object.entries(sections).map(([title, allRows]) => {
    if (allRows.length === 0) return null;
    const rows = allRows.map((row) => sideBySideRow(title, row));
    const shown = rows.filter((row) => !showsOnlyDifferences || row.matches(".differs"));
    const hiddenCount = rows.length - shown.length;
    const remark = hiddenCount ? element("span.soft", {}, ` ${hiddenCount} equal, and hidden`) : null;
    const heading = element("th", { colSpan: headings.length + 1 }, title, remark);
    return element("tbody", { key: title }, element("tr.section", {}, heading), ...shown);
  });
  const cells = headings.map((heading) => element("th", {}, heading));
  const head = element("thead", {}, element("tr", {}, element("th"), ...cells));
  const table = element("table.side-by-side", {}, head, ...bodies);
  table.style.minWidth = `${LEAST_COLUMN_PIXELS * (headings.length + 1)}px`;
  return table;
}

/** Makes the card of such a table. Its setting in the address begins with `name`. */
function sideBySideCard(name) {
  const body = element("div.scroll");
  const toolbar = element("div.controls");
  const notes = element("p.note");
  const node = card("Side by side", element("div", {}, body, notes), { controls: [toolbar] });
  node.id = `${name}-table`;

  function show(headings, sections, note = "") {
    const setting = `${name}.rows`;
    const isPressed = address.get(setting) === "different";
    const onclick = () => address.change({ [setting]: isPressed ? null : "different" });
    patch(toolbar, element("button", { ariaPressed: isPressed, onclick }, "Only differences"));
    patch(body, headings.length > 0 ? sideBySideTable(headings, sections, isPressed) : null);
    patch(notes, note);
  }

  return { node, show };
}
