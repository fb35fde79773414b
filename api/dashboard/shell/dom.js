// Describes the page as a tree, and changes the document to match. A string is always text.
//
// An element lives for as long as its place in the tree does, so it keeps its focus, its selection
// and what was typed in it. A child's place is its `key`, or else its position. A button's label is
// part of its place, so that one button never turns into another.

import { act } from "./actions.js";

// These are the user's to change, so they are written only when the description changes.
const LIVE_PROPERTIES = ["value", "checked", "open"];
// With these events a person asks for a change, unlike with a move of the pointer.
const REQUESTS = ["click", "submit", "change", "input"];

class Description {
  constructor(name, props, children) {
    const [tag, ...classes] = name.split(".");
    Object.assign(this, { name, tag, children });
    this.props = { ...props, class: [...classes, props.class].filter(Boolean).join(" ") || null };
  }
}

// `name` is a tag with any classes, as in "p.quiet". An object of props may come before the children.
// Beside attributes and handlers, it may have `key`, `style`, and the hooks `ondraw` and `onremove`,
// which are given the element.
export function h(name, ...rest) {
  const hasProps = rest[0]?.constructor === Object;
  return new Description(name, hasProps ? rest.shift() : {}, rest);
}

// For each element that has been drawn: its props, its children by place, and why it is blocked.
const records = new WeakMap();

function recordOf(element) {
  if (!records.has(element)) records.set(element, { props: {}, children: new Map(), blocks: new Set() });
  return records.get(element);
}

// With `holdsLists`, a list or table keeps its rows while the pointer or the keyboard is in it.
export function draw(parent, nodes, { holdsLists = false } = {}) {
  const drawing = { holdsLists, hooks: [] };
  patchChildren(parent, [nodes], drawing);
  for (const hook of drawing.hooks) hook();
}

// A blocked button takes no clicks. Unlike a disabled one, it keeps the focus.
export function setBlocked(button, reason, isBlocked) {
  const { blocks } = recordOf(button);
  blocks[isBlocked ? "add" : "delete"](reason);
  button.ariaDisabled = blocks.size ? "true" : null;
}

function* placed(nodes, prefix = "") {
  for (const [index, node] of nodes.entries()) {
    if (Array.isArray(node)) yield* placed(node, `${prefix}${index}.`);
    else if (node instanceof Description) {
      const label = node.tag === "button" ? node.children.flat().filter((each) => typeof each === "string") : "";
      yield [JSON.stringify([prefix, node.props.key ?? [index], node.name, label]), node];
    } else if (node || node === 0) yield [`${prefix}${index}`, String(node)];
  }
}

function patchChildren(parent, nodes, drawing) {
  const record = recordOf(parent), old = record.children, wanted = new Map(placed(nodes));
  const places = placesToShow(parent, [...old.keys()], [...wanted.keys()], drawing);
  record.children = new Map(places.map((place) => [place, old.get(place) ?? create(wanted.get(place))]));
  for (const [place, child] of old) if (!record.children.has(place)) discard(child);
  let next = parent.firstChild;
  for (const [place, child] of record.children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
    if (wanted.has(place)) patch(child, wanted.get(place), drawing);
  }
}

function placesToShow(parent, old, wanted, { holdsLists }) {
  if (!parent.matches("tbody, ul, ol")) return wanted;
  const wouldMove = old.some((place, index) => place !== wanted[index]);
  const isHeld = holdsLists && wouldMove && parent.matches(isHovering() ? ":hover, :has(:focus-visible)" : ":has(:focus-visible)");
  parent.toggleAttribute("data-held", isHeld);
  return isHeld ? old : wanted;
}

// On a touch screen, :hover stays on whatever was touched last.
const isHovering = () => !matchMedia("(hover: none) and (pointer: coarse)").matches;

const create = (node) => (typeof node === "string" ? new Text() : document.createElement(node.tag));

function discard(child) {
  const forget = (element) => {
    const record = records.get(element);
    records.delete(element);
    record?.children.forEach(forget);
    record?.props.onremove?.(element);
  };
  forget(child);
  child.remove();
}

function patch(element, node, drawing) {
  if (typeof node === "string") {
    // Text that only grows keeps its selection, and most of its layout.
    if (!node.startsWith(element.data)) element.data = node;
    else if (node.length > element.length) element.appendData(node.slice(element.length));
    return;
  }
  const record = recordOf(element), old = record.props, { props } = node;
  const changed = Object.keys({ ...old, ...props }).filter((name) => old[name] !== props[name]);
  const isLive = (name) => LIVE_PROPERTIES.includes(name);
  record.props = props;
  for (const name of changed) if (!isLive(name)) setProp(element, name, props[name], old[name]);
  patchChildren(element, node.children, drawing);
  // After the children, since a select needs its options.
  // Writing the value that a field already has would disturb a date that is being typed.
  for (const name of changed.filter(isLive)) if (element[name] !== props[name]) element[name] = props[name] ?? "";
  if (props.ondraw) drawing.hooks.push(() => props.ondraw(element));
}

function setProp(element, name, value, old) {
  if (["key", "ondraw", "onremove"].includes(name)) return;
  if (name.startsWith("on")) element.addEventListener(name.slice(2), handle);
  else if (name === "style") for (const each in { ...old, ...value }) element.style.setProperty(each, value?.[each] ?? null);
  else if (name === "disabled" && element.localName === "button") setBlocked(element, "disabled", value);
  else if (value === null || value === undefined || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
  else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}

function handle(event) {
  const handler = records.get(event.currentTarget)?.props[`on${event.type}`];
  if (handler) act(() => handler(event), { isAsked: REQUESTS.includes(event.type) });
}
