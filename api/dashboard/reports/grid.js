// Shows a table's rows. Unlike a list, it has any number of columns, and scrolls sideways.

import { h } from "../shell/dom.js";
import { count, plural } from "../shell/format.js";
import { note } from "../shell/widgets.js";
import { inPageWords } from "./forms.js";

// The columns from `firstNew` on are marked as answers.
export function grid(label, columns, rows, firstNew = columns.length) {
  const kind = (index) => (index >= firstNew ? "new" : null);
  return h("div.grid", { role: "region", "aria-label": label, tabindex: 0 },
    h("table",
      h("thead", h("tr", columns.map((name, index) => h("th", { scope: "col", class: kind(index) }, name)))),
      h("tbody", rows.map((cells) => h("tr", cells.map((text, index) => h("td", { class: kind(index) }, h("div", text))))))));
}

export function answeredRows(label, { columns, new_columns, rows, summary }) {
  const names = [...columns, ...new_columns], errorAt = summary.failed ? names.findLastIndex((name) => /^error(_\d+)?$/.test(name)) : -1;
  return grid(label, names, rows.map((cells) => cells.map((text, index) => (index === errorAt ? inPageWords(text) : text))), columns.length);
}

export const problemNotes = (problems, describe) =>
  problems.map(({ rows, example }) => note("warn", `${describe(rows)}${rows > 1 ? ". The first is" : ","} on ${inPageWords(example)}`));

export const summaryNotes = ({ problems, cut_short, skipped }) => [
  problemNotes(problems, (rows) => `${plural(rows, "row")} failed`),
  cut_short > 0 && note("warn", `${count(cut_short)} of the answers reached the limit on their length, and stop short.`),
  skipped > 0 && note(null, `${plural(skipped, "row")} had nothing in the prompt's columns, and got no answer.`),
];
