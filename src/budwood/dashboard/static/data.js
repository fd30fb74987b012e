// Getting the run's data. The live dashboard asks the server, and a report has it all in RECORDED.
"use strict";

const IS_LIVE = typeof RECORDED === "undefined";
/** JSON has no NaN and no infinity, so dashboard/wire.py writes objects with this key instead. */
const NUMBER_TAG = "$number";
const BAD_REQUEST = 400;

/** The server has refused a request because of what the user has typed. */
class InputError extends Error {}

function parseAnswer(text) {
  if (!text.includes(NUMBER_TAG)) return JSON.parse(text); // This is several times as quick.
  const isTagged = (value) => typeof value?.[NUMBER_TAG] === "string";
  return JSON.parse(text, (_, value) => (isTagged(value) ? Number(value[NUMBER_TAG]) : value));
}

async function askServer(path, parameters) {
  let response;
  let text;
  try {
    response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`);
    text = await response.text();
  } catch {
    throw new Error("budwood dashboard is no longer running");
  }
  if (response.ok) return parseAnswer(text);
  if (response.headers.get("Content-Type") !== "application/json") {
    throw new Error(`the server could not answer ${path}: see the output of budwood dashboard`);
  }
  const { problem } = parseAnswer(text);
  throw response.status === BAD_REQUEST ? new InputError(problem) : new Error(problem);
}

function recordedAnswer(path, parameters) {
  const text = RECORDED.answers[[path, ...Object.values(parameters)].join("/")];
  if (text != null) return parseAnswer(text);
  return { unavailable: "this report leaves that out. To see it, run budwood dashboard" };
}
