// The panel that shows a table of trials. The server gives the rows best first.
"use strict";

const ROWS_PER_PAGE = 100;

/** The user's sort order and page for each table. The settings last across changes of tab. */
const tableSettings = {};

function compareCells(left, right) {
  if (typeof left === "number" && typeof right === "number") return left - right;
  return formatValue(left).localeCompare(formatValue(right), "en", { numeric: true });
}

/** Returns the rows in the user's order. In either direction, rows with no value come last. */
function sortedRows({ columns, rows }, { sortColumn, isDescending }) {
  const index = columns.indexOf(sortColumn);
  if (index === -1) return rows;
  const withValue = rows.filter((row) => row[index] != null);
  const withoutValue = rows.filter((row) => row[index] == null);
  const sign = isDescending ? -1 : 1;
  withValue.sort((left, right) => sign * compareCells(left[index], right[index]));
  return withValue.concat(withoutValue);
}

/** Makes the row of one trial. `isNumeric` tells for each column whether it is aligned right. */
function trialRow(app, columns, row, isNumeric) {
  const [id, status, ...values] = row;
  const whyInexact = row[columns.indexOf("inexact")];
  const marks = [inexactMark(whyInexact), outdatedMark(row[columns.indexOf("outdated")])];
  const [, , ...valueIsNumeric] = isNumeric;
  const valueCells = values.map((value, index) => {
    const selector = valueIsNumeric[index] ? "td.number" : "td";
    return element(selector, { title: String(value ?? "") }, formatValue(value));
  });
  return element(
    "tr",
    { onclick: () => app.openTrial(id) },
    element("td.number", {}, app.trialLink(id, String(id))),
    element("td", {}, statusBadge(status), ...marks),
    ...valueCells,
  );
}

/** Makes the panel of the table that the server gives under `path`. */
function tablePanel(app, title, path) {
  tableSettings[path] ??= { sortColumn: null, isDescending: false, page: 0 };
  const settings = tableSettings[path];
  const body = element("div.scroll");
  const rangeLabel = element("span");
  const previousButton = element("button", { onclick: () => turnPage(-1) }, "Previous");
  const nextButton = element("button", { onclick: () => turnPage(1) }, "Next");
  const pager = [rangeLabel, previousButton, nextButton];
  let table = null;

  function turnPage(change) {
    settings.page += change;
    draw();
  }

  function sortBy(column) {
    settings.isDescending = settings.sortColumn === column && !settings.isDescending;
    settings.sortColumn = column;
    settings.page = 0;
    draw();
  }

  function heading(column, isNumeric) {
    const name = column.replace(/^config\./, "");
    const button = element("button", { onclick: () => sortBy(column) }, name);
    const cell = element(isNumeric ? "th.number" : "th", {}, button);
    if (settings.sortColumn === column) {
      cell.ariaSort = settings.isDescending ? "descending" : "ascending";
    }
    return cell;
  }

  function tableOf(rows) {
    const isNumeric = table.columns.map((_, index) =>
      rows.some((row) => typeof row[index] === "number"),
    );
    const headings = table.columns.map((column, index) => heading(column, isNumeric[index]));
    return element(
      "table.trials",
      {},
      element("thead", {}, element("tr", {}, ...headings)),
      element("tbody", {}, ...rows.map((row) => trialRow(app, table.columns, row, isNumeric))),
    );
  }

  function drawPager(start, end, total) {
    rangeLabel.textContent = `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(total)}`;
    previousButton.disabled = start === 0;
    nextButton.disabled = end >= total;
    for (const control of pager) control.hidden = total <= ROWS_PER_PAGE;
  }

  function draw() {
    const total = table.rows.length;
    const lastPage = Math.ceil(total / ROWS_PER_PAGE) - 1;
    settings.page = Math.max(Math.min(settings.page, lastPage), 0);
    const start = settings.page * ROWS_PER_PAGE;
    const rows = sortedRows(table, settings).slice(start, start + ROWS_PER_PAGE);
    body.replaceChildren(total > 0 ? tableOf(rows) : element("p.soft", {}, "No trials."));
    drawPager(start, start + rows.length, total);
  }

  async function update() {
    table = await app.fetchData(path);
    draw();
  }

  const node = card(title, body, { controls: pager });
  node.id = path;
  return { nodes: [node], update };
}
