// The panel that shows a table of trials. The server gives the rows best first.
"use strict";

const ROWS_PER_PAGE = 100;

function compareCells(left, right) {
  if (left === right) return 0;
  if (typeof left === "number" && typeof right === "number") return left - right;
  return formatValue(left).localeCompare(formatValue(right), "en", { numeric: true });
}

/** Returns the user's order for the table of this name. Its `column` is null for best first. */
function sortOrder(name) {
  return {
    column: address.get(`${name}.sort`),
    isDescending: address.get(`${name}.order`) === "descending",
  };
}

/** Returns the rows in order. In either direction, NaN and then the missing values come last. */
function sortedRows({ columns, rows }, { column, isDescending }) {
  const index = columns.indexOf(column);
  if (index === -1) return rows;
  const missing = rows.filter((row) => row[index] == null);
  const notNumbers = rows.filter((row) => Number.isNaN(row[index]));
  const others = rows.filter((row) => row[index] != null && !Number.isNaN(row[index]));
  const sign = isDescending ? -1 : 1;
  others.sort((left, right) => sign * compareCells(left[index], right[index]));
  return others.concat(notNumbers, missing);
}

function valueCell(column, value, isNumeric) {
  const selector = isNumeric ? "td.number" : "td";
  // Most trials have no reason, and a dash for each would only distract.
  if (value == null && column === "reason") return element(selector);
  const title = value == null ? "No value" : String(value);
  return element(selector, { title }, valueNode(value));
}

/** Makes the row of one trial. `isNumeric` tells for each column whether it is aligned right. */
function trialRow(app, columns, row, isNumeric) {
  const [id, status] = row;
  const whyInexact = row[columns.indexOf("inexact")];
  const marks = [inexactMark(whyInexact), outdatedMark(row[columns.indexOf("outdated")])];
  const cells = row.map((value, index) => valueCell(columns[index], value, isNumeric[index]));
  cells[0] = element("td.number", {}, app.trialLink(id, String(id)));
  cells[1] = element("td", {}, statusBadge(status), ...marks);

  function onclick(event) {
    const isForSomethingElse = event.target.closest("a, .tick") || holdsSelection(event.target);
    if (!isForSomethingElse) app.openTrial(id);
  }

  return element("tr", { key: id, onclick }, element("td.tick", {}, tickBox(id)), ...cells);
}

function columnHeading(tableName, columns, column, isNumeric) {
  const order = sortOrder(tableName);
  const isSorted = order.column === column;
  const changes = {
    [`${tableName}.sort`]: column,
    [`${tableName}.order`]: isSorted && !order.isDescending ? "descending" : null,
    [`${tableName}.page`]: null,
  };
  // A parameter keeps its prefix only if another column has its name.
  const shortName = column.replace(/^config\./, "");
  const label = columns.includes(shortName) ? column : shortName;
  const button = element("button", { onclick: () => address.change(changes) }, label);
  const cell = element(isNumeric ? "th.number" : "th", { key: column, title: column }, button);
  if (isSorted) cell.ariaSort = order.isDescending ? "descending" : "ascending";
  return cell;
}

function trialsTable(app, name, columns, rows) {
  const isNumeric = columns.map((_, index) => rows.some((row) => typeof row[index] === "number"));
  const headings = columns.map((column, index) =>
    columnHeading(name, columns, column, isNumeric[index]),
  );
  return element(
    "table.trials",
    {},
    element("thead", {}, element("tr", {}, element("td.tick"), ...headings)),
    element("tbody", {}, ...rows.map((row) => trialRow(app, columns, row, isNumeric))),
  );
}

/** Makes the button that shows the columns which the table leaves out at first, if it has any. */
function moreColumnsButton(name, count) {
  if (count === 0) return null;
  const isPressed = address.get(`${name}.columns`) === "all";
  const onclick = () => address.change({ [`${name}.columns`]: isPressed ? null : "all" });
  const label = `${formatCount(count)} more ${count === 1 ? "column" : "columns"}`;
  return element("button", { key: "columns", ariaPressed: isPressed, onclick }, label);
}

/** Makes the panel of the table that the server gives under `name`. */
function tablePanel(app, title, name) {
  const body = element("div.scroll");
  const toolbar = element("div.controls");
  const notes = element("p.note");

  async function update(run) {
    const columns = address.get(`${name}.columns`) === "all" ? "all" : "main";
    const table = await app.fetchData(name, { columns });
    const total = table.rows.length;
    const { start, end, controls } = pager(name, total, ROWS_PER_PAGE);
    const rows = sortedRows(table, sortOrder(name)).slice(start, end);
    const emptyText = app.where ? "No trial passes the filter." : "There are no trials yet.";
    patch(
      body,
      total > 0 ? trialsTable(app, name, table.columns, rows) : element("p.soft", {}, emptyText),
    );
    const allTrials = `The first ${total} of ${formatCount(run.matching)} trials`;
    patch(
      toolbar,
      filterMark(app, run),
      ...compareControls(),
      total < run.matching ? element("a", { href: address.link("trials") }, allTrials) : null,
      moreColumnsButton(name, table.moreColumnCount),
      ...controls,
    );
    patch(notes, run.noteOnPages ?? "");
  }

  const node = card(title, element("div", {}, body, notes), { controls: [toolbar] });
  node.id = name;
  return { nodes: [node], update };
}
