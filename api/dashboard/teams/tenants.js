// The list of tenants.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { count } from "../shell/format.js";
import { filters, link, pageOf, pager } from "../shell/navigation.js";
import { badge, button, card, field, input, select, table } from "../shell/widgets.js";
import { budgetMeter } from "./budget.js";
import { modelsText } from "./settings.js";

const PAGE_SIZE = 20;
const LIMITS = [
  ["requests_per_minute", "requests/min"], ["tokens_per_minute", "tokens/min"], ["max_queued", "waiting"], ["max_running", "running"],
];
const addTenant = () => go(["teams", "new"]);

function limitsText(settings) {
  const given = LIMITS.filter(([name]) => settings[name]).map(([name, unit]) => `${count(settings[name])} ${unit}`);
  return [...given, settings.max_lane !== "interactive" && `up to the ${settings.max_lane} lane`].filter(Boolean).join(", ") || null;
}

function keysOf({ name, named_keys: named, settings: { keys } }) {
  return [link(["teams", "keys"], { tenant: name }, `${count(named)} named`), keys.length > 0 && h("div.quiet", `${keys.length} in the policy`)];
}

export const noTenants = () => card("This service has no keys", null,
  h("p", "Anyone who can reach it is an admin, and all work belongs to the tenant ", h("code", "default"), "."),
  h("p", "To give teams their own keys, limits and budgets, start with a tenant for the admins."),
  h("div.row", button("Add the first tenant", addTenant, { class: "primary" })));

function draw(_, place, { data: tenants }) {
  if (!tenants.length) return noTenants();
  const { search = "" } = place.query;
  const page = pageOf(tenants.filter(({ name }) => name.toLowerCase().includes(search.trim().toLowerCase())), place, PAGE_SIZE);
  const title = ({ id, name, settings }) => h("div.row", link(["teams", id], {}, name), settings.admin && badge("admin", "busy"));
  return card("Tenants", button("Add tenant", addTenant, { class: "primary" }),
    filters(place, field("Find a tenant", input({ name: "search", type: "search", value: search }))),
    table({
      label: "Tenants", rows: page.data, key: ({ id }) => id, empty: "No tenant has that in its name.",
      columns: [
        { title: "Tenant", class: "wide", cell: title },
        { title: "Weight", width: "7%", cell: ({ settings }) => String(settings.weight) },
        { title: "Models", width: "15%", class: "clipped", cell: ({ settings }) => modelsText(settings.models) },
        { title: "Keys", width: "11%", cell: keysOf },
        { title: "Limits", width: "20%", class: "wide", cell: ({ settings }) => limitsText(settings) },
        { title: "This month", width: "27%", class: "wide", cell: ({ budget, name }) => budgetMeter(budget, name) },
      ],
    }),
    pager(place, page));
}

export const tenantsPage = { draw };

// The address may name a tenant that has been removed, which still has its keys and usage.
export function tenantFilter({ query: { tenant } }, tenants) {
  const names = new Set([...tenants.map(({ name }) => name), tenant].filter(Boolean));
  return field("Tenant", select({ name: "tenant", value: tenant }, [["", "Any"], ...names]));
}
