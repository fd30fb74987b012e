// The view of a trial's log.
"use strict";

const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/** Returns text as a terminal shows it: with no colour codes, and a progress bar's last state. */
function asPrinted(text) {
  const lines = text.replace(TERMINAL_CODES, "").split(/\r?\n/);
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

/** Makes a card that follows a growing log, unless the user has scrolled up or selected text. */
function logCard() {
  const view = element("pre.log");
  const note = element("p.note");
  const node = card("Log", element("div", {}, view, note));
  node.hidden = true;

  function show(trial) {
    node.hidden = !trial.log;
    if (!trial.log) return;
    const text = asPrinted(trial.log);
    const isAtTheEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - 4;
    const isBeingRead = !isAtTheEnd || holdsSelection(view);
    // A long log loses its first lines as it grows, which would move the text that is being read.
    if (isBeingRead && trial.isLogCut && view.textContent && text !== view.textContent) {
      patch(note, "The log has grown. To follow it, scroll to its end and select no text.");
      return;
    }
    patch(view, text);
    if (!isBeingRead) view.scrollTop = view.scrollHeight;
    const cutNote = "This is only the end of the log. The command budwood log prints all of it.";
    patch(note, trial.isLogCut ? cutNote : "");
  }

  return { node, show };
}
