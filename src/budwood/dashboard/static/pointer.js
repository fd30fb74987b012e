// Waiting for the user to let go of the mouse button. If a row moved between the press and the
// release, the click would be lost, and a figure that is redrawn forgets a drag.
"use strict";

/** While the button is down, this holds a promise of its release, and the function to resolve it. */
let press = null;

async function pointerIsUp() {
  while (press) await press.promise;
}

function endPress() {
  // The click follows the release in the same task, and must be handled before anything is drawn.
  if (press) setTimeout(press.resolve);
  press = null;
}

function beginPress(event) {
  // A menu that opens takes the release for itself.
  if (event.button === 0 && !event.target.closest("select")) press ??= Promise.withResolvers();
}

addEventListener("pointerdown", beginPress, { capture: true });
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(name, endPress, { capture: true });
}
// The button may also be released where the page cannot see it.
addEventListener("blur", endPress);
addEventListener("pointermove", (event) => {
  if (event.buttons === 0) endPress();
});
