// The fields that a report extracts from each row, and the rows of inputs that name them.

import { h } from "../shell/dom.js";
import { button, field, input, select } from "../shell/widgets.js";

// "choice" is a string with `choices`.
const TYPES = [["string", "Text"], ["choice", "One of a list"], ["integer", "Whole number"], ["number", "Number"], ["boolean", "Yes or no"]];

const rowAfter = (rows) => ({ key: (rows.at(-1)?.key ?? 0) + 1, name: "", type: "string", choices: "" });

// The API's `fields`, from the rows. It throws if one is half filled in.
export function fieldsOf(rows) {
  const named = rows.filter((row) => row.name.trim() || row.choices.trim());
  if (!named.length) throw new Error("Name at least one field, or let the answer be free text.");
  return named.map(({ name, type, choices }) => {
    if (!name.trim()) throw new Error("Every field needs a name.");
    if (type !== "choice") return { name, type };
    const listed = choices.split(choices.includes(";") ? ";" : ",").map((each) => each.trim()).filter(Boolean);
    if (!listed.length) throw new Error(`List the choices for the field “${name}”.`);
    return { name, choices: listed };
  });
}

export const fieldsFrom = (fields) => fields.map(({ name, type = "string", choices }, index) => ({
  key: index + 1, name, type: choices ? "choice" : type,
  choices: choices?.some((each) => each.includes(",")) ? `${choices.join("; ")};` : choices?.join(", ") ?? "",
}));

export const describeField = ({ name, type = "string", choices }) => `${name}: ${choices?.join(", ") ?? new Map(TYPES).get(type)}`;

// `onchange` is given all the rows.
export function fieldRows(given, onchange) {
  const rows = given.length ? given : [rowAfter([])];
  const inputs = (row, index) => {
    const props = (name) => ({ value: row[name], oninput: ({ target }) => onchange(rows.with(index, { ...row, [name]: target.value })) });
    function remove({ currentTarget }) {
      currentTarget.closest(".stack").querySelector(":scope > .row > button").focus();
      onchange(rows.toSpliced(index, 1));
    }
    return h("div.field-row", { key: row.key, role: "group", "aria-label": `Field ${index + 1}` },
      field("Name", input({ ...props("name"), maxlength: 200 })),
      field("Type", select(props("type"), TYPES)),
      button("Remove", remove, { about: `field ${index + 1}` }),
      row.type === "choice" && field("Choices", input(props("choices")), "With commas between them, or semicolons if they hold commas."));
  };
  function add({ currentTarget }) {
    const list = currentTarget.closest(".stack");
    onchange([...rows, rowAfter(rows)]);
    // Once it has been drawn.
    setTimeout(() => [...list.querySelectorAll(".field-row")].at(-1).querySelector("input").focus());
  }
  return h("div.stack", rows.map(inputs), h("div.row", button("Add a field", add)));
}
