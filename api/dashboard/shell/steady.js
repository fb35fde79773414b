// Keeps a drawing from surprising the person at the page. dom.js holds the rows of the list that
// they are in, and this covers the rest: what they are at stays where it is, the focus is never
// dropped, and no click reaches a button that they did not aim at.

import { setBlocked } from "./dom.js";

// The rows of a grid are left out. They cannot be clicked, and grow as their answers arrive.
const CONTROLS = "a, button, input, select, textarea, summary, tr:not(.grid tr)";
// How long a button that has come under the pointer takes no clicks.
const SETTLE_MS = 800;
let pointer = null;

const pointedAt = (selector) => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(selector);

export function drawSteadily(drawAll, isNewPage) {
  const button = pointedAt("button"), focusPath = ancestry(document.activeElement);
  const anchor = [pointedAt(CONTROLS), document.querySelector(":focus-visible")].find(isOnScreen);
  const top = anchor?.getBoundingClientRect().top;
  drawAll();
  if (isNewPage) {
    document.body.style.minHeight = null;
    scrollTo(0, 0);
  } else if (anchor?.isConnected) scrollDown(anchor.getBoundingClientRect().top - top);
  if (document.activeElement === document.body) keepFocus(focusPath);
  const arrived = pointedAt("button");
  if (arrived && arrived !== button) {
    setBlocked(arrived, "settling", true);
    setTimeout(setBlocked, SETTLE_MS, arrived, "settling", false);
  }
}

// Whether it is part of the page that scrolls, and in sight.
function isOnScreen(element) {
  if (!element?.closest("main > *") || element.closest("dialog")) return false;
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

function scrollDown(pixels) {
  if (Math.abs(pixels) < 1) return;
  // A short page has nowhere to scroll to.
  document.body.style.minHeight = `${scrollY + pixels + innerHeight}px`;
  scrollBy(0, pixels);
}

const ancestry = (element) => (element && element !== document.body ? [element, ...ancestry(element.parentElement)] : []);

// The focus goes to what surrounded the element that had it, where Enter does nothing.
function keepFocus(path) {
  const heir = path.find((each) => each.isConnected);
  if (heir && heir.tabIndex < 0) heir.tabIndex = -1;
  heir?.focus({ preventScroll: true });
}

function ignore(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

for (const name of ["pointermove", "pointerdown"])
  addEventListener(name, ({ clientX: x, clientY: y }) => (pointer = { x, y }), { capture: true, passive: true });
// The mouse has left the window, or a finger was lifted and has not come back for a second tap.
document.documentElement.addEventListener("pointerleave", ({ pointerType }) => {
  const last = pointer;
  setTimeout(() => pointer === last && (pointer = null), pointerType === "mouse" ? 0 : SETTLE_MS);
});

// A double click is one click, and a key that is held down is one press.
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button && (button.ariaDisabled || event.detail > 1)) ignore(event);
}, { capture: true });
addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) ignore(event);
}, { capture: true });
