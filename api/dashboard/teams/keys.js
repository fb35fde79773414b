// Makes, lists and revokes named keys, at #/teams/keys.

import { h } from "../shell/dom.js";
import { draft, keepDraft } from "../shell/drafts.js";
import { date, dateTime, plural } from "../shell/format.js";
import { cursor, filters, pager } from "../shell/navigation.js";
import { confirm, inform } from "../shell/notices.js";
import { get, post, remove } from "../shell/service.js";
import { badge, button, card, field, form, input, select, submit, table } from "../shell/widgets.js";
import { secretBox } from "./secret.js";
import { noTenants, tenantFilter } from "./tenants.js";

const PAGE_SIZE = 20;
const TONES = { active: "good", expired: "warn", revoked: "bad" };
// The keys that were made here and not yet put away. As a draft, they outlast a reload.
const UNCOPIED = "new keys";
const uncopied = () => draft(UNCOPIED) ?? [];
const putAway = (id) => keepDraft(UNCOPIED, uncopied().filter((each) => each.id !== id));

// The midnight that ends a day in this browser's zone. A day on which the clocks change is not 24 hours long.
function endOf(day) {
  const [year, month, dayOfMonth] = day.split("-").map(Number);
  return new Date(year, month - 1, dayOfMonth + 1) / 1000;
}

function today(now) {
  const local = now - 60 * new Date(1000 * now).getTimezoneOffset();
  return new Date(1000 * local).toISOString().slice(0, 10);
}

function expiryText({ expires_at: at }) {
  if (!at) return "never";
  return date(at - 1) === date(at) ? dateTime(at) : `end of ${date(at - 1)}`;
}

export function keysPage() {
  // The key whose Copy button is to get the focus.
  let justMade = null;

  async function makeKey({ tenant, name, day }, element) {
    const made = await post("/admin/keys", { tenant, name: name.trim(), expires_at: day ? endOf(day) : null });
    keepDraft(UNCOPIED, [made, ...uncopied()]);
    justMade = made.id;
    element.elements.name.value = "";
  }

  function newKey({ id, name, tenant, key }) {
    const ondraw = (element) => {
      if (justMade !== id) return;
      justMade = null;
      element.querySelector("button").focus();
    };
    return h("div", { key: id, ondraw },
      secretBox(`Copy the key “${name}” of ${tenant} now. Once you hide it, it cannot be shown again.`, key,
        button("Hide", () => putAway(id), { about: name })));
  }

  function maker(place, tenants) {
    const choices = [["", "Choose…"], ...tenants.map(({ name, settings }) => [name, settings.admin ? `${name} (admin)` : name])];
    const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
    return card("New key", null,
      form({ onsubmit: makeKey },
        h("div.fields.settings",
          field("For tenant", select({ name: "tenant", required: true, value: place.query.tenant }, choices), "It gets all of the tenant's rights."),
          field("Key's name", input({ name: "name", required: true, maxlength: 200 }), "Who or what it is for."),
          field("Last day", input({ name: "day", type: "date", min: today(place.queue.now), max: "2999-12-31" }), `Optional. Time zone: ${zone}.`)),
        h("div.row", submit("Create key"))),
      uncopied().map(newKey));
  }

  return {
    load({ query }) {
      const { tenant, status, search } = query;
      return get("/admin/keys", { tenant, status, search, after: cursor({ query }), limit: PAGE_SIZE });
    },
    draw: (keys, place, { data: tenants }) => [tenants.length ? maker(place, tenants) : noTenants(), keyList(keys, place, tenants)],
  };
}

async function revoke({ id, name, tenant }, isOwn) {
  const text = `${id} will never work again.${isOwn ? " You are signed in with it, so you will be signed out." : ""}`;
  if (!(await confirm({ title: `Revoke the key “${name}” of ${tenant}?`, text, action: "Revoke key" }))) return;
  await remove(`/admin/keys/${id}`);
  putAway(id);
  inform(`“${name}” is revoked.`);
}

function keyList(keys, place, tenants) {
  const { status, search } = place.query, isOwn = (key) => key.id === keys.caller_id;
  const revoker = (key) => button("Revoke", () => revoke(key, isOwn(key)), { about: `${key.name} of ${key.tenant}`, disabled: key.status !== "active" });
  return card("Keys", h("span.quiet", { role: "status" }, plural(keys.total, "key")),
    filters(place,
      field("Name or id", input({ name: "search", type: "search", value: search })),
      tenantFilter(place, tenants),
      field("Status", select({ name: "status", value: status }, [["", "Any"], ...Object.keys(TONES)]))),
    table({
      label: "Keys", rows: keys.data, key: (key) => key.id, empty: "There are none. Keys in the policy are not listed.",
      columns: [
        { title: "Name", class: "wide", cell: (key) => [h("div.row", key.name, isOwn(key) && badge("yours", "busy")), h("div.quiet.mono", key.id)] },
        { title: "Tenant", width: "20%", class: "wide", cell: (key) => key.tenant },
        { title: "Status", width: "10%", cell: (key) => badge(key.status, TONES[key.status]) },
        { title: "Made", width: "12%", cell: (key) => date(key.created_at) },
        { title: "Expires", width: "16%", cell: expiryText },
        { title: "", width: "6rem", class: "actions", cell: revoker },
      ],
    }),
    pager(place, keys));
}
