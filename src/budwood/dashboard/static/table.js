// The table of trials. The server gives them best first.
"use strict";

const ROWS_A_PAGE = 100;

function compare(one, other) {
  const areNumbers = typeof one === "number" && typeof other === "number";
  return areNumbers ? one - other : shown(one).localeCompare(shown(other), "en", { numeric: true });
}

function sortedRows(rows, index, sign) {
  if (index < 0) return rows;
  const present = rows.filter((row) => row[index] != null);
  present.sort((one, other) => sign * compare(one[index], other[index]));
  return present.concat(rows.filter((row) => row[index] == null));
}

function tablePanel(app, title, source) {
  const order = (choices[source] ??= { column: null, sign: 1, page: 0 });
  const [body, range] = [element("div.scroll"), element("span")];
  const turn = (label, by) => element("button", { onclick: () => ((order.page += by), draw()) }, label);
  const [back, next] = [turn("Previous", -1), turn("Next", 1)];
  let table;

  function heading(column, isNumber) {
    const onclick = () => {
      Object.assign(order, { sign: order.column === column ? -order.sign : 1, column, page: 0 });
      draw();
    };
    const cell = element(isNumber ? "th.number" : "th", {}, element("button", { onclick }, withoutPrefix(column)));
    if (order.column === column) cell.ariaSort = order.sign > 0 ? "ascending" : "descending";
    return cell;
  }

  function line([id, status, ...values], areNumbers) {
    const cells = values.map((value, n) =>
      element(areNumbers[n + 2] ? "td.number" : "td", { title: value == null ? "" : String(value) }, shown(value)));
    const first = element("td.number", {}, element("a", { href: app.link(`trial/${id}`) }, String(id)));
    return element("tr", { onclick: () => app.openTrial(id) }, first, element("td", {}, statusOf(status)), ...cells);
  }

  function draw() {
    const { columns, rows } = table;
    order.page = Math.max(Math.min(order.page, Math.ceil(rows.length / ROWS_A_PAGE) - 1), 0);
    const start = order.page * ROWS_A_PAGE;
    const page = sortedRows(rows, columns.indexOf(order.column), order.sign).slice(start, start + ROWS_A_PAGE);
    const areNumbers = columns.map((_, n) => page.some((row) => typeof row[n] === "number"));
    const head = element("thead", {}, element("tr", {}, ...columns.map((name, n) => heading(name, areNumbers[n]))));
    const lines = element("tbody", {}, ...page.map((row) => line(row, areNumbers)));
    body.replaceChildren(rows.length ? element("table.trials", {}, head, lines) : element("p.soft", {}, "No trials."));
    range.textContent = `${counted(start + 1)} to ${counted(start + page.length)} of ${counted(rows.length)}`;
    [back.disabled, next.disabled] = [!start, start + page.length >= rows.length];
    back.hidden = next.hidden = range.hidden = rows.length <= ROWS_A_PAGE;
  }

  const node = card(title, body, { controls: [range, back, next] });
  node.id = source;
  return { node, update: async () => ((table = await app.ask(source)), draw()) };
}
