// The controls that turn the pages of a long list.
"use strict";

/** Returns the items to show, from `start` up to `end`, and the controls. One page needs none. */
function pager(name, itemCount, itemsPerPage) {
  const setting = `${name}.page`;
  const pageCount = Math.max(Math.ceil(itemCount / itemsPerPage), 1);
  const number = Math.min(address.pageNumber(setting), pageCount);
  const start = (number - 1) * itemsPerPage;
  const end = Math.min(start + itemsPerPage, itemCount);

  function turnButton(label, target) {
    const disabled = target < 1 || target > pageCount;
    // A figure's zoom would not suit the figure on another page.
    const changes = { [setting]: target > 1 ? target : null, [`${name}.zoom`]: null };
    const onclick = () => address.change(changes);
    return element("button", { key: label, disabled, onclick }, label);
  }

  const range = `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(itemCount)}`;
  const controls = [
    element("span", { key: "range" }, range),
    turnButton("Previous", number - 1),
    turnButton("Next", number + 1),
  ];
  return { number, start, end, controls: pageCount > 1 ? controls : [] };
}
