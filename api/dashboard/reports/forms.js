// What the forms for reports and batches share: their times, and the labels of the API's fields.

import { h } from "../shell/dom.js";
import { field, input } from "../shell/widgets.js";

export const LABELS = {
  prompt: "Prompt", system: "Instructions for every row", fields: "Fields", schema: "JSON schema", model: "Model",
  max_tokens: "Longest answer", temperature: "Temperature", sheet: "Sheet", header_line: "Header line",
  start_at: "Start at", finish_by: "Finish by", completion_window: "time limit",
};

// A message of the service, with the page's labels for the fields that it names. A row's error is
// worded for `fairlane run`, and so names flags.
export const inPageWords = (message) => message
  .replace(/use fairlane run --long [^.]*/, "let the command `fairlane run` split it")
  .replace("--max-tokens", "`max_tokens`")
  .replace(/`(\w+)`/g, (quoted, name) => (Object.hasOwn(LABELS, name) ? `“${LABELS[name]}”` : quoted));

export function rethrowInPageWords(error) {
  error.message = inPageWords(error.message);
  throw error;
}

// `propsOf` gives the props for the input of that name.
export function timeFields(propsOf = (name) => ({ name })) {
  const time = (name, hint) => field(LABELS[name], input({ type: "datetime-local", ...propsOf(name) }), hint);
  return h("div.fields.times",
    time("start_at", "Optional. Otherwise it starts now."),
    time("finish_by", "Optional. If it falls behind, it gets more of the service. If it is late, it still runs to its end."));
}

// The API's `start_at` and `finish_by`, from the values of those inputs, which are in the user's zone.
export function timesOf(values) {
  const seconds = (name) => (values[name] ? new Date(values[name]).getTime() / 1000 : undefined);
  const times = { start_at: seconds("start_at"), finish_by: seconds("finish_by") };
  // The service would take it, but a person has more likely mistaken the day.
  if (times.finish_by < Date.now() / 1000) throw new Error(`“${LABELS.finish_by}” is in the past.`);
  return times;
}
