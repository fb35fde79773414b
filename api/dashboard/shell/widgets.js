// The parts that views are made of.

import { redraw, refresh } from "./actions.js";
import { h, setBlocked } from "./dom.js";
import { clearRefusals, complain, isBug } from "./notices.js";

export { dialog } from "./notices.js";

// Blocks a button until its work is done and the page shows the result.
function whileBusy(element, work, onError) {
  clearRefusals();
  const setBusy = (isBusy) => {
    setBlocked(element, "busy", isBusy);
    element.ariaBusy = isBusy ? "true" : null;
  };
  try {
    const result = work();
    if (!(result instanceof Promise)) return;
    setBusy(true);
    result.catch(onError).then(refresh).finally(() => setBusy(false));
  } catch (error) {
    onError(error);
  }
}

const named = (label, about) => [label, about].filter(Boolean).join(" ");

// `about` names the button's target, for screen readers and for a notice of its failure.
export function button(label, onclick, { about, ...props } = {}) {
  const run = (event) => whileBusy(event.currentTarget, () => onclick(event), (error) => complain(error, named(label, about)));
  return h("button", { type: "button", "aria-description": about, ...props, onclick: run }, label);
}

export const submit = (label, props) => h("button.primary", { type: "submit", ...props }, label);

// Why each form's last submission failed.
const refusals = new WeakMap();

// `onsubmit` is given the named fields' values and the form. What it throws is shown in the form.
export function form({ onsubmit, about, ...props }, ...children) {
  const run = (event) => {
    event.preventDefault();
    const element = event.currentTarget, sender = event.submitter ?? element;
    refusals.delete(element);
    whileBusy(sender, () => onsubmit(Object.fromEntries(new FormData(element, event.submitter)), element), (error) => {
      if (error.isUncertain || isBug(error)) complain(error, named(event.submitter?.textContent, about));
      if (!error.isStale) refusals.set(element, error.message);
      redraw();
    });
  };
  const showRefusal = (element) => {
    const text = refusals.get(element.parentNode) ?? "";
    if (element.textContent !== text) element.textContent = text;
    element.hidden = !text;
  };
  return h("form.stack", { autocomplete: "off", ...props, onsubmit: run }, children, h("p.note.bad", { role: "alert", ondraw: showRefusal }));
}

export function field(label, control, hint) {
  Object.assign(control.props, { "aria-label": label, "aria-description": typeof hint === "string" ? hint : null });
  return h("label.field", h("span", label), control, hint && h("small", hint));
}

export const input = (props) => h("input", props);
export const checkbox = (label, props) => h("label.check", h("input", { type: "checkbox", ...props }), label);

// An option is its value, or its value and its label.
export function select(props, options) {
  const pairs = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  // A select whose value is none of its options would show a blank.
  const value = "value" in props && !pairs.some(([each]) => String(each) === String(props.value)) ? pairs[0]?.[0] : props.value;
  return h("select", { ...props, value }, pairs.map(([each, label]) => h("option", { key: each, value: each }, label)));
}

export function card(title, tools, ...children) {
  return h("section.card.stack", (title || tools) && h("div.row.heading", h("h2.grow", title), tools), children);
}

// Its columns keep their widths whatever is in them, so that a refresh moves nothing sideways.
export function table({ label, rows, key, columns, empty = "There are none." }) {
  const shown = columns.filter(Boolean);
  const heading = ({ title, width, class: kind }) => h("th", { scope: "col", class: kind, style: { width } }, title);
  const cell = (row) => (column) => h("td", { class: column.class, "data-label": column.title }, column.cell(row) ?? "–");
  return h("div.table",
    h("table", { "aria-label": label },
      h("thead", h("tr", shown.map(heading))),
      h("tbody", rows.map((row, index) => h("tr", { key: key ? key(row) : index }, shown.map(cell(row)))))),
    !rows.length && h("p.empty", empty));
}

// A tone is "good", "bad", "warn", "busy" or none.
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const note = (tone, ...children) => h("p.note", { class: tone, role: tone === "bad" ? "alert" : null }, children);

// `mark` is a second fraction, such as a target.
export function meter(fraction, { tone, mark, label } = {}) {
  const percent = (part) => Math.round(1000 * Math.min(1, part || 0)) / 10;
  return h("div.meter", { class: tone, role: "meter", "aria-label": label, "aria-valuenow": percent(fraction) },
    h("div.filled", { style: { width: `${percent(fraction)}%` } }),
    mark !== undefined && h("div.mark", { style: { left: `${percent(mark)}%` } }));
}

export const facts = (pairs) =>
  h("dl.facts", pairs.filter(Boolean).map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value ?? "–"))));
