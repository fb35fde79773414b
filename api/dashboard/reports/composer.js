// A report that is being written: its draft, which survives a reload, and what the service says of it.

import { go } from "../shell/address.js";
import { draft, keepDraft } from "../shell/drafts.js";
import { confirm } from "../shell/notices.js";
import { getCached } from "../shell/service.js";
import { Fetched, slowly } from "./fetched.js";
import { fieldsFrom, fieldsOf } from "./fields.js";
import { LABELS, rethrowInPageWords, timesOf } from "./forms.js";
import { start } from "./progress.js";
import { Uploader } from "./uploader.js";

const TRIAL_ROWS = 5;
const NO_TABLE = { file_id: "", filename: "", sheet: "", header_line: "" };
// All but `fields` are as their inputs hold them. `shape` is "text", "fields" or "schema".
const BLANK = {
  ...NO_TABLE, prompt: "", system: "", shape: "text", fields: [], schema: "",
  model: "", max_tokens: "", temperature: "", start_at: "", finish_by: "",
};

export class Composer {
  values = { ...BLANK, ...draft("report") };
  uploader = new Uploader("table");
  uploadProblem = null;
  preview = new Fetched();
  trial = new Fetched();
  estimate = new Fetched();
  #models = [];

  set(changes) {
    keepDraft("report", Object.assign(this.values, changes));
  }

  // The props that tie an input to the draft. What is being typed is never written back to it.
  bound(name) {
    return {
      oninput: ({ target }) => this.set({ [name]: target.value }),
      ondraw: (element) => element.value !== this.values[name] && (element.value = this.values[name]),
    };
  }

  get model() {
    return this.#models.includes(this.values.model) ? this.values.model : this.#models[0];
  }

  // Returns the names of the models that can write.
  async load() {
    this.#readTable();
    const { data } = await getCached("/v1/models");
    return (this.#models = data.filter((each) => each.task === "generate").map((each) => each.id));
  }

  async upload(file) {
    this.uploadProblem = null;
    try {
      this.#choose(await this.uploader.send(file));
    } catch (error) {
      if (!error.isStale) this.uploadProblem = `${file.name} was not uploaded. ${error.message}`;
    }
  }

  // Takes a table that is already stored.
  use(file) {
    this.#choose(file);
    go(["reports", "new"]);
  }

  // Takes the table and the settings of an earlier report.
  async copy({ input_file_id, input_filename, settings }) {
    const { fields, schema, ...rest } = settings;
    const question = { title: "Replace the new report that you have begun?", text: "Its prompt will be lost.", action: "Replace it" };
    if (![settings.prompt, ""].includes(this.values.prompt) && !(await confirm(question))) return;
    this.#reset({
      ...Object.fromEntries(Object.entries(rest).map(([name, value]) => [name, String(value)])),
      file_id: input_file_id, filename: input_filename, shape: fields ? "fields" : schema ? "schema" : "text",
      fields: fieldsFrom(fields ?? []), schema: schema ? JSON.stringify(schema, null, 2) : "",
    });
    go(["reports", "new"]);
  }

  // Changes `sheet` or `header_line`.
  readAs(changes) {
    this.set(changes);
    this.#readTable();
  }

  tryRows() {
    const body = this.#settings();
    this.trial.clear();
    this.trial.start(JSON.stringify(body), async (signal) => {
      const trial = await slowly("POST", "/v1/reports/trial", { body: { ...body, rows: TRIAL_ROWS }, signal });
      // After a trial, the service knows the workers' speed even if it had no other work.
      this.#estimate(body);
      return trial;
    });
  }

  askForEstimate() {
    this.#estimate(this.#settings());
  }

  // Whether the trial or the estimate is of the draft as it is now.
  isCurrent(fetched) {
    try {
      return fetched.about === JSON.stringify(this.#settings());
    } catch {
      return false;
    }
  }

  async start() {
    const body = { ...this.#settings(), ...timesOf(this.values) }, sent = JSON.stringify(this.values);
    await start("/v1/reports", body, `The report on ${this.values.filename}`).catch(rethrowInPageWords);
    // While it waited out an outage, its user may have begun the next.
    if (sent === JSON.stringify(this.values)) this.#reset({});
  }

  #reset(values) {
    this.set({ ...BLANK, ...values });
    for (const each of [this.preview, this.trial, this.estimate]) each.clear();
  }

  #choose({ id, filename }) {
    this.preview.clear();
    this.readAs({ ...NO_TABLE, file_id: id, filename });
  }

  #readTable() {
    const { file_id, sheet, header_line } = this.values, query = { sheet, header_line };
    if (file_id) this.preview.ensure(JSON.stringify([file_id, query]), (signal) => slowly("GET", `/v1/files/${file_id}/table`, { query, signal }));
  }

  #estimate(body) {
    this.estimate.clear();
    this.estimate.start(JSON.stringify(body), (signal) => slowly("POST", "/v1/reports/estimate", { body, signal }));
  }

  // The body that a trial, an estimate and a report share. It throws if the draft is not ready.
  #settings() {
    const { values } = this, number = (name) => (values[name] ? Number(values[name]) : undefined);
    if (!values.file_id) throw new Error("Choose a table first.");
    if (!values.prompt.trim()) throw new Error("Write a prompt first.");
    return {
      file_id: values.file_id,
      // Several sheets may have the prompt's columns, and the one that is shown is meant.
      sheet: values.sheet || this.preview.value?.sheet || undefined,
      header_line: number("header_line"),
      prompt: values.prompt,
      system: values.system || undefined,
      fields: values.shape === "fields" ? fieldsOf(values.fields) : undefined,
      schema: values.shape === "schema" ? parsed(values.schema) : undefined,
      model: this.model,
      max_tokens: number("max_tokens"),
      temperature: number("temperature"),
    };
  }
}

function parsed(schema) {
  try {
    return JSON.parse(schema);
  } catch (error) {
    throw new Error(`The ${LABELS.schema} is not valid JSON: ${error.message}`);
  }
}
