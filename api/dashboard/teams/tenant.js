// The form for a new tenant at #/teams/new, and for one that exists at #/teams/ID.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { draft, keepDraft } from "../shell/drafts.js";
import { plural } from "../shell/format.js";
import { link } from "../shell/navigation.js";
import { confirm, inform } from "../shell/notices.js";
import { getCached, post, remove, request, signIn } from "../shell/service.js";
import { button, card, checkbox, field, form, input, note, submit } from "../shell/widgets.js";
import { budgetMeter } from "./budget.js";
import { Edits } from "./edits.js";
import { secretBox } from "./secret.js";
import { GROUPS, SETTINGS } from "./settings.js";

const NEW_NAME = "new tenant's name", FIRST_KEY = "first key";
// This page makes several requests at once, and must be able to undo what it did.
const OWN_CONNECTIONS = 10;
const IN_FILE = "The --config file has this tenant too. A change made here stays, also through restarts, until that same setting is edited in the file.";

export function tenantPage() {
  // A tenant's form stays, with what was typed in it, if another admin removes the tenant.
  const lastSeen = new Map();

  async function load({ path: [, id], queue }) {
    if (id === "new" && !draft(FIRST_KEY)) keepDraft(FIRST_KEY, newKey());
    const [offered, policy] = await Promise.all([getCached("/v1/models"), getCached("/admin/policy")]);
    // /v1/models has only what this admin may use.
    const names = [...queue.models.map((each) => each.model), ...offered.data.map((each) => each.id), ...Object.keys(policy.aliases)];
    return { served: [...new Set(names)], retention_s: policy.queue.retention_s };
  }

  function draw({ served, retention_s }, { path: [, id], queue }, { data: tenants, defaults }) {
    const choices = { served, whenEmpty: { ...defaults, retention_s } };
    if (id === "new") return newTenant({ choices, defaults, isFirst: !tenants.length });
    const found = tenants.find((each) => each.id === id);
    if (found) lastSeen.set(id, found);
    const tenant = lastSeen.get(id);
    if (!tenant) return note("warn", "There is no such tenant. It may have been removed. ", link(["teams"], {}, "See all tenants"));
    return oldTenant(tenant, { choices, defaults, isGone: !found, isOwn: tenant.name === queue.tenant });
  }

  return { load, draw };
}

const newKey = () => `sk-fl-${Array.from(crypto.getRandomValues(new Uint8Array(24)), (byte) => byte.toString(16).padStart(2, "0")).join("")}`;

function newTenant({ choices, defaults, isFirst }) {
  const edits = new Edits("new", { ...defaults, admin: isFirst }, defaults), key = draft(FIRST_KEY);

  async function onsubmit(values, element) {
    const name = values.name.trim(), { settings } = checked(edits, element, isFirst).body;
    if (isFirst) {
      const text = "From then on, every request needs a key. Programs that send none will be refused.";
      if (!(await confirm({ title: `Add ${name}, and turn keys on?`, text, action: "Turn keys on" }))) return;
      // An open service takes any key. Afterwards, a refresh without this one would sign its admin out.
      await signIn(key);
      Object.assign(settings, { admin: true, keys: [key] });
    }
    await post("/admin/tenants", { name, settings }).catch(blameField(element));
    edits.dropAll();
    for (const each of [NEW_NAME, FIRST_KEY]) keepDraft(each, undefined);
    inform(isFirst ? `Keys are on, and you are signed in as ${name}.` : `${name} is added. Now make it a key.`);
    go(...(isFirst ? [["teams"]] : [["teams", "keys"], { tenant: name }]));
  }

  const nameProps = { name: "name", required: true, maxlength: 64, value: draft(NEW_NAME), oninput: ({ target }) => keepDraft(NEW_NAME, target.value) };
  return card(isFirst ? "The first tenant" : "New tenant", null,
    form({ onsubmit, key: "new", about: draft(NEW_NAME) },
      h("div.fields.settings",
        field("Name", input(nameProps), isFirst ? "Only the name “default” keeps the jobs and files made so far." : "It cannot be changed later.")),
      isFirst && secretBox("This will be its key. Copy it now, since it is not shown again.", key, checkbox("I have saved this key", { required: true })),
      settingsFields(edits, { ...choices, whyAdminIsFixed: isFirst && "The first tenant is an admin, so that someone can add the others." }),
      h("div.row", submit("Add tenant"), link(["teams"], {}, "Back to tenants"))));
}

function oldTenant(tenant, { choices, defaults, isGone, isOwn }) {
  const { id, name } = tenant, path = `/admin/tenants/${id}`, edits = new Edits(id, tenant.settings, defaults);
  const changes = edits.changed().length;

  async function onsubmit(_, element) {
    const { body, onSaved } = checked(edits, element, isOwn);
    const { body: saved } = await request("PATCH", path, { body }).catch(blameField(element));
    Object.assign(tenant, saved);
    onSaved(saved.settings);
    inform(`${name} is saved.`);
  }

  async function removeTenant() {
    const keys = plural(tenant.named_keys + tenant.settings.keys.length, "key");
    const text = `Its ${keys} will never work again, and nobody can read its jobs or files. Unfinished jobs still run.`;
    if (!(await confirm({ title: `Remove ${name}?`, text: tenant.in_file ? `${text} Take it out of the --config file too.` : text, action: "Remove tenant" }))) return;
    await remove(path);
    edits.dropAll();
    inform(`${name} is removed.`);
    go(["teams"]);
  }

  const links = h("div.row.links", link(["teams", "keys"], { tenant: name }, "Its keys"), link(["teams", "usage"], { tenant: name, by: "key_name" }, "Its usage"));
  return card(name, links,
    isGone ? note("bad", "This tenant has been removed, so nothing here can be saved.") : h("div", h("small.quiet", "Used this month"), h("div", budgetMeter(tenant.budget))),
    tenant.in_file && !isGone && note(null, IN_FILE),
    form({ onsubmit, key: id, about: name },
      settingsFields(edits, { ...choices, whyAdminIsFixed: isOwn && "You are signed in as this tenant, so only another admin can take this away or remove it." }),
      h("div.row",
        submit("Save", { disabled: isGone || !changes }),
        button("Discard changes", edits.dropAll, { disabled: !changes }),
        h("span.quiet.grow", changes > 0 && `${plural(changes, "change")} not saved`),
        button("Remove", removeTenant, { class: "danger", about: name, disabled: isGone || isOwn }))));
}

function settingsFields(edits, context) {
  const listed = edits.current({ name: "models" }) ?? [];
  // A setting that was typed back to its value follows the service again.
  const settle = (setting) => () => edits.isChanged(setting) || edits.drop(setting);
  const control = (setting) => h("div.setting", { class: edits.isChanged(setting) && "changed", onfocusout: settle(setting) },
    setting.kind.control(setting, edits.entry(setting), (entry) => edits.enter(setting, entry), { ...context, listed }));
  return GROUPS.map(({ title, settings, isWide }) => h("fieldset",
    h("legend", title),
    h("div.stack",
      h("div", { class: !isWide && "fields settings" }, settings.map(control)),
      settings.map((setting) => edits.isInConflict(setting) && conflict(edits, setting)))));
}

function conflict(edits, setting) {
  const { label, kind } = setting, value = edits.value(setting);
  const mine = value === undefined || typeof value === "string" ? edits.entry(setting) : kind.words(value);
  return h("div.note.warn.row", { role: "alert", "data-conflict": setting.name },
    h("span.grow", `${label}: someone else has changed this to `, h("b", kind.words(edits.current(setting))), ". Yours is ", h("b", mine), "."),
    button("Keep mine", () => edits.keepMine(setting), { about: label }),
    button("Use theirs", () => edits.drop(setting), { about: label }));
}

// What to save. It throws for an entry that cannot be sent.
function checked(edits, element, isOwn) {
  for (const setting of edits.changed()) {
    const value = edits.value(setting);
    if (value === undefined) throw fieldError(element, setting, `it must be ${setting.kind.form}.`);
    if (isOwn && setting.name === "max_connections" && (value ?? Infinity) < OWN_CONNECTIONS)
      throw fieldError(element, setting, `with fewer than ${OWN_CONNECTIONS}, you could not use this page.`);
  }
  return edits.toSave();
}

function fieldError(element, { name, label }, problem) {
  element.elements[name].focus();
  return new Error(`${label}: ${problem}`);
}

// Puts the service's refusal in the form's words.
const blameField = (element) => (error) => {
  const setting = error.param === "name" ? { name: "name", label: "Name" } : SETTINGS.find(({ name }) => error.param === `settings.${name}`);
  if (!setting) throw error;
  const problem = error.code === "tenant_changed" ? "someone else has changed it, so nothing was saved. Choose a value, and save again." : error.message;
  throw fieldError(element, setting, problem.replace(/^`.*?`: /, ""));
};
