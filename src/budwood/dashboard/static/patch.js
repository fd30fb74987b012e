// Changing the page under the user's hands. A node that stays on the page keeps its focus, its
// selected text and its scroll position, so new content is copied into the old nodes.
"use strict";

/** These properties have no attribute that mirrors them. */
const UNMIRRORED_PROPERTIES = ["onclick", "onchange", "checked"];

/** Makes the children of `parent` look like `children`. Nulls are left out. */
function patch(parent, ...children) {
  const wanted = children
    .filter((child) => child != null)
    .map((child) => (child instanceof Node ? child : new Text(child)));
  // A node is matched by its `key` property or else by its tag. Equal ones are matched in order.
  const identityOf = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const oldNodes = Map.groupBy(parent.childNodes, identityOf);
  const nodes = wanted.map((model) => {
    const old = oldNodes.get(identityOf(model))?.shift();
    if (old) patchNode(old, model);
    return old ?? model;
  });
  arrange(parent, nodes);
}

function patchNode(node, model) {
  if (node instanceof Text) {
    patchText(node, model.data);
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const name of UNMIRRORED_PROPERTIES) {
    if (node[name] !== model[name]) node[name] = model[name];
  }
  // A menu changes its choice when its options move, so the choice is read first and set last.
  const choice = model.value;
  patch(node, ...model.childNodes);
  if (node instanceof HTMLSelectElement && node.value !== choice) node.value = choice;
}

/** Replaces only the end that differs, so that a selection in a growing log lasts. */
function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let common = 0;
  while (common < old.length && old[common] === text[common]) common += 1;
  node.replaceData(common, old.length - common, text.slice(common));
}

function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

/** Makes exactly these nodes the children of `parent`, in this order. */
function arrange(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) {
    if (!kept.has(child)) child.remove();
  }
  let restore = null;
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) {
      next = node.nextSibling;
      continue;
    }
    if (node.isConnected) restore ??= rememberFocusAndSelection();
    parent.insertBefore(node, next);
  }
  restore?.();
}

/** A node that is moved loses its focus and its selection. The returned function gives both back. */
function rememberFocusAndSelection() {
  const focused = document.activeElement;
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  return () => {
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    if (!isCollapsed) selection.setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
  };
}
