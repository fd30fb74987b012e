// The page's address, which holds everything that the user has set. So Back and a reload work.
//
// The hash is a route, then any settings, then the filter: "#trials;trials.sort=lr?lr<0.1".
"use strict";

/** A person may have typed the address, so a stray "%" stands for itself. */
function decodeLeniently(text) {
  return text.replace(/(%[0-9a-f]{2})+/gi, (escapes) => {
    try {
      return decodeURIComponent(escapes);
    } catch {
      return escapes;
    }
  });
}

/** Splits text at its first `separator`. Without a separator, the second part is empty. */
function splitOnce(text, separator) {
  const [first, ...rest] = text.split(separator);
  return [first, rest.join(separator)];
}

function parseHash() {
  const [place, filter] = splitOnce(location.hash.slice(1), "?");
  const [route, ...pairs] = place.split(";");
  const settings = pairs.map((pair) => splitOnce(pair, "=").map(decodeLeniently));
  return {
    route: route || "overview",
    settings: new Map([...settings, ["where", decodeLeniently(filter)]]),
  };
}

const address = {
  /** The app sets this function, which is called after each change of the address. */
  onChange: null,

  get route() {
    return parseHash().route;
  },

  /** Returns the text of a setting, or null. The filter is the setting "where". */
  get(name) {
    return parseHash().settings.get(name) || null;
  },

  /** Returns a setting that counts pages from 1. Any other text means the first page. */
  pageNumber(name) {
    const number = Number(address.get(name));
    return Number.isInteger(number) && number > 0 ? number : 1;
  },

  /** Returns the hash for a route, with the settings kept. A change to null removes a setting. */
  link(route, changes = {}) {
    const { where, ...settings } = { ...Object.fromEntries(parseHash().settings), ...changes };
    const pairs = Object.entries(settings)
      .filter(([, value]) => value != null && value !== "")
      .map((pair) => pair.map(encodeURIComponent).join("="));
    const filter = where ? `?${encodeURIComponent(where)}` : "";
    return `#${[route, ...pairs].join(";")}${filter}`;
  },

  /** Changes settings. Back undoes the change, together with the last one if it `amendsLast`. */
  change(changes, { amendsLast = false } = {}) {
    const hash = address.link(address.route, changes);
    if (hash === address.link(address.route)) return;
    if (amendsLast) {
      history.replaceState(null, "", hash);
    } else {
      history.pushState(null, "", hash);
    }
    address.onChange();
  },
};
