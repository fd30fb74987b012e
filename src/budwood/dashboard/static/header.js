// The top of the page: the run's name and state, the filter, the tabs and the theme.
"use strict";

const TYPING_PAUSE_MILLISECONDS = 400;

const filterInput = byId("where");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** This is set while the box holds text that is not yet in the address. */
let typingTimer = null;
/** The address that the user's typing has made. One press of Back undoes all of that typing. */
let typedHash = null;

function describeState(run) {
  if (run.running) return app.isLive ? "Running" : "Written while it ran";
  return run.reason ? `Ended: ${run.reason}` : "";
}

function drawState(text, isLive) {
  patch(byId("state"), text);
  byId("state").classList.toggle("live", isLive);
}

function drawHeader(run, currentPage) {
  document.title = `${run.name} · Budwood`;
  patch(byId("name"), run.name);
  byId("name").title = run.path;
  drawState(describeState(run), run.running && app.isLive);
  patch(byId("matching"), app.where ? shareOfTrials(run) : "");

  const tabs = Object.entries(PAGES).filter(([, page]) => page.title && page.isOffered(run));
  const links = tabs.map(([name, page]) => {
    const ariaCurrent = name === currentPage ? "page" : null;
    return element("a", { key: name, href: address.link(name), ariaCurrent }, page.title);
  });
  patch(byId("tabs"), ...links);
}

function drawProblems(problems) {
  patch(byId("problem"), problems.join("\n"));
  byId("problem").hidden = problems.length === 0;
}

/** Makes the filter's box and the theme agree with the address. */
function drawControls() {
  const systemTheme = prefersDark.matches ? "dark" : "light";
  const theme = address.get("theme");
  document.documentElement.dataset.theme = ["light", "dark"].includes(theme) ? theme : systemTheme;
  const where = app.isLive ? (address.get("where") ?? "") : RECORDED.where;
  if (typingTimer == null && filterInput.value.trim() !== where) filterInput.value = where;
}

function applyTypedFilter() {
  clearTimeout(typingTimer);
  typingTimer = null;
  address.change({ where: filterInput.value.trim() }, { amendsLast: location.hash === typedHash });
  typedHash = location.hash;
}

function finishTyping() {
  if (typingTimer != null) applyTypedFilter();
  typedHash = null;
}

function setUpFilter() {
  filterInput.oninput = () => {
    clearTimeout(typingTimer);
    typingTimer = setTimeout(applyTypedFilter, TYPING_PAUSE_MILLISECONDS);
  };
  filterInput.onchange = finishTyping;
  byId("filter").onsubmit = (event) => {
    event.preventDefault();
    finishTyping();
  };
  // A report can only show the filter that it was written with.
  filterInput.readOnly = !app.isLive;
  if (!app.isLive && !RECORDED.where) byId("filter").style.visibility = "hidden";
}

function setUpTheme() {
  prefersDark.onchange = address.onChange;
  byId("theme").onclick = () => {
    const isDark = document.documentElement.dataset.theme === "dark";
    address.change({ theme: isDark ? "light" : "dark" });
  };
}
