// The three steps to a report: a table, a prompt that is tried on a few rows, and the start.

import { h } from "../shell/dom.js";
import { count, duration, plural } from "../shell/format.js";
import { button, card, facts, field, form, input, note, select, submit } from "../shell/widgets.js";
import { fieldRows } from "./fields.js";
import { inPageWords, LABELS, timeFields } from "./forms.js";
import { answeredRows, grid, problemNotes, summaryNotes } from "./grid.js";

const SUFFIXES = ".csv,.tsv,.txt,.xlsx,.xlsm,.parquet,.jsonl,.ndjson,.json";
const SHAPES = [["text", "Free text, in one column"], ["fields", "Fields, each in its own column"], ["schema", "JSON that follows a schema"]];

const failure = (error) => error && note("bad", inPageWords(error.message));
const status = (text) => h("p.quiet", { role: "status" }, text);

export function newReport(composer, models) {
  if (!models.length) return note("warn", "No model that writes text is offered to this key, so it cannot make reports.");
  return [tableStep(composer), h("div.columns", promptStep(composer, models), trialStep(composer)), startStep(composer)];
}

function tableStep(composer) {
  const { values, preview: { value: table, error, isBusy } } = composer, sheets = table?.sheets ?? error?.sheets ?? [];
  function onchange({ target }) {
    const [file] = target.files;
    // Otherwise choosing the same file again, perhaps mended, would be no change.
    target.value = "";
    return file && composer.upload(file);
  }
  // A name that is no sheet's, so that choosing any sheet is a change.
  const sheet = values.sheet || table?.sheet || "", unchosen = sheet ? [] : [["", "Choose one"]];
  const size = table && `${plural(table.row_count, "row")} and ${plural(table.columns.length, "column")}`;
  return card("1. Choose a table", null,
    h("div.row",
      h("label.chooser", input({ type: "file", accept: SUFFIXES, "aria-label": "Table", onchange }), values.file_id ? "Choose another file" : "Choose a file"),
      h("strong", values.filename),
      status(isBusy && !error ? "Reading it…" : size || (!values.file_id && "CSV, Excel, Parquet or JSON Lines, with up to 50,000 rows"))),
    composer.uploader.draw(),
    composer.uploadProblem && note("bad", composer.uploadProblem),
    values.file_id && h("div.fields.narrow",
      sheets.length > 1 && field(LABELS.sheet,
        select({ value: sheet, onchange: ({ target }) => composer.readAs({ sheet: target.value, header_line: "" }) }, [...unchosen, ...sheets])),
      field(LABELS.header_line,
        input({ type: "number", min: 1, placeholder: "Found by itself", value: values.header_line, onchange: ({ target }) => composer.readAs({ header_line: target.value }) }))),
    failure(error),
    table && [table.notes.map((each) => note(null, `${each[0].toUpperCase()}${each.slice(1)}.`)), grid("First rows of the table", table.columns, table.rows)]);
}

// A button for each column, which writes its name into the prompt at the cursor.
function columnButtons(composer) {
  const names = (composer.preview.value?.columns ?? []).map((name) => name.replace(/\s+/g, " ").trim());
  const insert = (name) => ({ currentTarget }) => {
    const box = currentTarget.form.elements.prompt;
    box.setRangeText(`{${name}}`, box.selectionStart, box.selectionEnd, "end");
    box.focus();
    composer.set({ prompt: box.value });
  };
  const usable = [...new Set(names)].filter((name) => /^[^{}]+$/.test(name));
  return usable.length > 0 && h("div.chips", { role: "group", "aria-label": "Insert a column" },
    usable.map((name) => button(`{${name}}`, insert(name), { key: name })));
}

function promptStep(composer, models) {
  const { values } = composer, bound = (name) => composer.bound(name);
  const chosen = (name, value) => ({ value, onchange: ({ target }) => composer.set({ [name]: target.value }) });
  const example = `Summarise this in one sentence: {${composer.preview.value?.columns.at(-1) ?? "text"}}`;
  // A field that is wrong must be in sight for the browser to point at it.
  const reveal = ({ target }) => void (target.closest("details").open = true);
  const number = (name, props) => input({ type: "number", oninvalid: reveal, ...props, ...bound(name) });
  return card("2. Write a prompt", null, form({ onsubmit: () => composer.tryRows() },
    field(LABELS.prompt, h("textarea", { name: "prompt", rows: 5, placeholder: example, ...bound("prompt") }),
      "The model gets it once for each row, with that row's cell in the place of each {column}."),
    columnButtons(composer),
    field("The answer is", select(chosen("shape", values.shape), SHAPES),
      values.shape !== "text" && "The model reads only the prompt, so say there what each field means."),
    values.shape === "fields" && fieldRows(values.fields, (fields) => composer.set({ fields })),
    values.shape === "schema" && field(LABELS.schema, h("textarea.mono", { rows: 6, spellcheck: "false", ...bound("schema") })),
    models.length > 1 && field(LABELS.model, select(chosen("model", composer.model), models)),
    h("details", h("summary", "More settings"), h("div.stack",
      field(LABELS.system, h("textarea", { rows: 2, ...bound("system") }), "The system message."),
      h("div.fields",
        field(LABELS.max_tokens, number("max_tokens", { min: 1, placeholder: "The usual" }), "In tokens. A token is about three quarters of a word."),
        field(LABELS.temperature, number("temperature", { min: 0, max: 2, step: "any", placeholder: "0" }), "From 0 to 2. Above 0, answers vary.")))),
    h("div.row", submit("Try the first rows", { disabled: composer.trial.isBusy }))));
}

function trialStep(composer) {
  const { trial } = composer, isOld = trial.value && !composer.isCurrent(trial);
  const words = trial.isBusy ? "The model is answering…"
    : isOld ? "This trial was of an earlier prompt or table. Try again to see the change."
    : trial.value ? `This is only a trial, of the first ${plural(trial.value.rows.length, "row")}. No report has started.`
    : !trial.error && "Try the prompt on a few rows before you run it on all of them. Their answers show here.";
  return card("Trial", button("Stop", () => trial.clear(), { about: "the trial", disabled: !trial.isBusy }),
    status(words),
    failure(trial.error),
    trial.value && [answeredRows("Rows of the trial", trial.value), summaryNotes(trial.value.summary)]);
}

// `answerTokens` is the length of a usual answer, if a trial has shown it.
function estimateFacts(estimate, answerTokens) {
  const { requests, prompt_tokens, max_output_tokens: most, min_s, max_s, tokens_left } = estimate;
  const likely = answerTokens && Math.min(most, Math.round(answerTokens * requests));
  const time = min_s === null ? "Not known yet"
    : likely ? `About ${duration(min_s + ((max_s - min_s) * likely) / most)}` : `${duration(min_s)} to ${duration(max_s)}`;
  return [
    facts([
      ["Rows", count(estimate.rows)],
      requests < estimate.rows && ["Different prompts", count(requests)],
      ["Tokens in prompts", count(prompt_tokens)],
      ["Tokens in answers", likely ? `About ${count(likely)}` : `Up to ${count(most)}`],
      ["Time, with no other work", time],
      tokens_left !== null && ["Tokens left this month", count(tokens_left)],
    ]),
    problemNotes(estimate.problems, (rows) => `${count(rows)} of the ${plural(estimate.sampled, "prompt")} that were checked would fail`),
    tokens_left !== null && prompt_tokens + (likely || most) > tokens_left
      && note("warn", "This may take more tokens than are left. The rows past the budget would fail."),
  ];
}

function startStep(composer) {
  const { estimate, trial } = composer, isCurrent = composer.isCurrent(estimate);
  const answerTokens = composer.isCurrent(trial) && trial.value?.answer_tokens;
  return card("3. Start the report", null, h("div.columns",
    form({ onsubmit: () => composer.askForEstimate() },
      h("div.row", h("button", { type: "submit" }, "Estimate"), status(estimate.isBusy ? "Checking every row…" : "The tokens and the time that it would take.")),
      isCurrent && failure(estimate.error),
      isCurrent && estimate.value && estimateFacts(estimate.value, answerTokens)),
    form({ onsubmit: () => composer.start(), about: composer.values.filename },
      timeFields((name) => composer.bound(name)),
      h("div.row", submit("Start report"), h("span.quiet", "It goes on when you close this tab.")))));
}
