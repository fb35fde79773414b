// What the page tells or asks its user, over whichever view is shown.

import { redraw } from "./actions.js";
import { h } from "./dom.js";
import { ServiceError } from "./service.js";

const FADE_MS = 6000;
let shown = [], question = null, made = 0;

// Shows a notice, and returns it. Its button has `label`, and calls `onclick` or else dismisses it.
export function notify(kind, text, { label = "Dismiss", onclick } = {}) {
  const notice = { key: ++made, kind, text, label, onclick };
  if (kind !== "waiting") shown = shown.filter((each) => each.text !== text);
  // They are stacked from the bottom of the window, so a new one moves none of the others.
  shown.unshift(notice);
  redraw();
  return notice;
}

function keepOnly(isKept) {
  shown = shown.filter(isKept);
  redraw();
}

export const dismiss = (notice) => keepOnly((each) => each !== notice);
export const clearNotices = () => keepOnly(() => false);
// A refusal is old news once its user tries something else. A warning is not.
export const clearRefusals = () => keepOnly((each) => each.kind !== "refusal");

export const inform = (text) => void setTimeout(dismiss, FADE_MS, notify("news", text));
export const warn = (text) => void notify("warning", text);

// Says why `what` failed. If it may have been done all the same, that stays until it is dismissed.
export function complain(error, what) {
  if (isBug(error)) reportError(error);
  if (error.isStale) return;
  if (error.isUncertain) warn(`${what ? `“${what}”` : "That"} may not have been done. ${error.message}`);
  else notify("refusal", what ? `${what}: ${error.message}` : error.message);
}

export const isBug = (error) => ![Error, ServiceError].includes(error.constructor);

// Asks before something that is hard to undo. The title names the target.
export function confirm({ title, text, action }) {
  withdrawQuestion();
  return new Promise((resolve) => {
    question = { key: ++made, title, text, action, resolve };
    redraw();
  });
}

function answer(isAgreed) {
  question?.resolve(isAgreed);
  question = null;
}

export const withdrawQuestion = () => answer(false);

// It is modal for as long as it is drawn. Escape calls `onclose`, which should stop drawing it.
export function dialog({ title, onclose, ...props }, ...children) {
  const ondraw = (element) => {
    if (element.matches(":modal")) return;
    element.removeAttribute("open");
    element.showModal();
  };
  // Closing it gives the focus back to whatever opened it.
  const onremove = (element) => element.close();
  const onClosed = ({ target }) => (target.open ? undefined : onclose());
  return h("dialog", { ...props, "aria-label": title, ondraw, onremove, onclose: onClosed }, h("div.stack", h("h2", title), children));
}

function confirmation({ key, title, text, action }) {
  return dialog({ key, title, role: "alertdialog", onclose: withdrawQuestion },
    text && h("p", text),
    h("div.row.end",
      h("button", { autofocus: true, onclick: withdrawQuestion }, "Go back"),
      h("button.primary.danger", { onclick: () => answer(true) }, action)));
}

export function notices(outage) {
  const row = (notice) => h("div.notice", { key: notice.key, class: notice.kind, role: notice.kind === "news" ? "status" : "alert" },
    h("span.grow", notice.text),
    h("button", { onclick: notice.onclick ?? (() => dismiss(notice)) }, notice.label));
  return [h("div.notices", shown.map(row)), outage && h("p", { id: "outage", role: "status" }, outage), question && confirmation(question)];
}
