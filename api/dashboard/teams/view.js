// An admin's tenants, keys and usage, under #/teams. Anyone else sees their own budget and usage.

import { tabs } from "../shell/navigation.js";
import { get } from "../shell/service.js";
import { budgetCard } from "./budget.js";
import { keysPage } from "./keys.js";
import { tenantPage } from "./tenant.js";
import { tenantsPage } from "./tenants.js";
import { loadUsage, usageCard } from "./usage.js";

const TABS = [[["teams"], "Tenants"], [["teams", "keys"], "Keys"], [["teams", "usage"], "Usage"]];

// A page is like a view, but an admin's is also given the reply of /admin/tenants.
const usagePage = { load: loadUsage, draw: usageCard };
const ownPage = {
  load: (place) => Promise.all([get("/v1/usage/budget"), loadUsage(place)]),
  draw: ([budget, usage], place) => [budgetCard(budget), usageCard(usage, place)],
};

export function teamsView() {
  const pages = new Map([[undefined, tenantsPage], ["keys", keysPage()], ["usage", usagePage]]), oneTenant = tenantPage();
  const pageAt = ({ path, queue }) => (queue.admin ? pages.get(path[1]) ?? oneTenant : ownPage);
  return {
    load: (place) => Promise.all([pageAt(place).load?.(place), place.queue.admin && get("/admin/tenants")]),
    draw: ([data, tenants], place) => [tenants && tabs(place, TABS), pageAt(place).draw(data, place, tenants)],
  };
}
