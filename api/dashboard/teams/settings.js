// The settings that a tenant's form shows.
//
// A setting's *entry* is what its control holds, and its *value* is what the API takes, with null
// for the default. Its kind turns each into the other, puts a value in words, and draws the control.

import { h } from "../shell/dom.js";
import { count } from "../shell/format.js";
import { checkbox, field, input, select } from "../shell/widgets.js";

const LANES = ["interactive", "standard", "batch"];
const SIZES = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["GB", 1e9], ["MiB", 2 ** 20], ["MB", 1e6]];
const TIMES = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];

export const modelsText = (names) => (names ? names.join(", ") || "none" : "all");

// `read` gives undefined for a text that is not `form`.
function typed({ write, read, form, inputmode }) {
  return {
    entryOf: (value) => (value === null ? "" : write(value)),
    valueOf: (entry) => (entry.trim() ? read(entry.trim()) : null),
    words: (value) => (value === null ? "not set" : write(value)),
    form,
    control({ name, label, hint, empty }, entry, enter, { whenEmpty }) {
      const placeholder = name in whenEmpty ? write(whenEmpty[name]) : empty;
      return field(label, input({ name, value: entry, placeholder, inputmode, oninput: ({ target }) => enter(target.value) }), hint);
    },
  };
}

// A dot is refused, because 1.000 is one in some countries and a thousand in others.
const whole = typed({
  write: count, form: "a whole number, such as 5,000", inputmode: "numeric",
  read: (text) => (/^(\d+|\d{1,3}([,_'\s]\d{3})+)$/.test(text) ? Number(text.replace(/\D/g, "")) : undefined),
});

const decimal = typed({
  write: String, form: "a number, such as 2 or 0.5",
  read: (text) => (/^(\d+\.?\d*|\.\d+)$/.test(text) ? Number(text) : undefined),
});

// The service reads the unit.
const withUnit = (units) => typed({
  read: (text) => decimal.valueOf(text) ?? text,
  write(value) {
    const [unit, size] = units.find(([, each]) => value % each === 0) ?? [];
    return unit ? `${value / size}${unit}` : String(value);
  },
});

const choice = (options) => ({
  entryOf: (value) => value ?? "",
  valueOf: (entry) => entry || null,
  words: (value) => value ?? "not set",
  control: ({ name, label, hint }, entry, enter) => field(label, select({ name, value: entry, onchange: ({ target }) => enter(target.value) }, options), hint),
});

const asItIs = { entryOf: (value) => value, valueOf: (entry) => entry };

const flag = {
  ...asItIs,
  words: (value) => (value ? "on" : "off"),
  control: ({ name, label, hint }, entry, enter, { whyAdminIsFixed }) => h("div.field",
    checkbox(label, { name, checked: entry, disabled: Boolean(whyAdminIsFixed), onchange: ({ target }) => enter(target.checked) }),
    h("small", whyAdminIsFixed || hint)),
};

// The entry is null for all models, or else the names. `listed` are those that the tenant has now.
const models = {
  ...asItIs,
  words: modelsText,
  control({ name }, entry, enter, { served, listed }) {
    const toggle = (model) => ({ target }) => enter(target.checked ? [...entry, model] : entry.filter((each) => each !== model));
    const box = (model) => h("div", { key: model }, checkbox(served.includes(model) ? model : `${model} (not served)`, {
      checked: entry?.includes(model) ?? true, disabled: !entry, onchange: entry && toggle(model),
    }));
    return h("div",
      checkbox("All models, and any that are added later", { name, checked: !entry, onchange: ({ target }) => enter(target.checked ? null : listed) }),
      h("div.models", [...new Set([...served, ...listed, ...(entry ?? [])])].map(box)),
      entry?.length === 0 && h("small.quiet", "With none chosen, it can run nothing."));
  },
};

const limit = (name, label, hint, kind = whole, empty = "no limit") => ({ name, label, hint, kind, empty });

export const GROUPS = [
  { title: "Share and budget", settings: [
    limit("weight", "Weight", "Against other tenants in the same lane.", decimal),
    limit("tokens_per_month", "Monthly tokens", "Its budget, for input and output."),
    { name: "max_lane", label: "Most urgent lane", kind: choice(LANES), hint: "It may use this one and those below." },
    { name: "default_lane", label: "Default lane", kind: choice([["", "the route's"], ...LANES]), hint: "For requests that choose none." },
  ] },
  { title: "Limits", settings: [
    limit("requests_per_minute", "Requests a minute", "For each of its keys."),
    limit("tokens_per_minute", "Tokens a minute", "For each of its keys."),
    limit("max_queued", "Waiting jobs", "For each model."),
    limit("max_scheduled", "Scheduled jobs", "If empty: as waiting jobs, or half the queue's.", whole, "automatic"),
    limit("max_running", "Running sequences", "For each model."),
    limit("max_batches", "Batches under way", "For each model."),
    limit("max_connections", "Open connections", "On each API replica."),
    limit("max_stored_bytes", "File storage", "Such as 500MB or 20GiB.", withUnit(SIZES)),
    limit("retention_s", "Ended jobs stay for", "From 10m to 3d.", withUnit(TIMES)),
  ] },
  { title: "Models", isWide: true, settings: [{ name: "models", label: "Models", kind: models }] },
  { title: "Rights", isWide: true, settings: [
    { name: "admin", label: "Admin", kind: flag, hint: "Its keys can change tenants, make keys, and cancel anyone's jobs." },
  ] },
];

export const SETTINGS = GROUPS.flatMap((group) => group.settings);
