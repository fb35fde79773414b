// Usage, and for an admin the named keys.

import { h } from "../shell/dom.js";
import { count, date } from "../shell/format.js";
import { filters } from "../shell/navigation.js";
import { confirm } from "../shell/notices.js";
import { download, getCached, orProblem, post, remove } from "../shell/service.js";
import { button, card, field, form, input, note, select, submit, table } from "../shell/widgets.js";

const GROUPS = ["tenant", "key", "model", "lane", "day"];
const usagePath = ({ queue }) => (queue.admin ? "/admin/usage" : "/v1/usage");
const groupOf = ({ query }) => query.by ?? GROUPS[0];

export function teamsView() {
  let made = null;

  async function load(place) {
    const asked = orProblem(getCached(usagePath(place), { group_by: groupOf(place) }));
    return Promise.all([asked, place.queue.admin && getCached("/admin/keys")]);
  }

  async function makeKey({ tenant, name, expiry }, element) {
    made = await post("/admin/keys", { tenant, name, expires_at: expiry || null });
    element.reset();
  }

  const draw = ([usage, keys], place) => [
    usageCard(usage, place),
    keys && card("Keys", null,
      keyTable(keys.data),
      made && note("warn", `Copy the key for ${made.name} now. It is not shown again: `, h("code", made.key)),
      form({ onsubmit: makeKey },
        h("div.fields",
          field("Tenant of the new key", input({ name: "tenant", required: true })),
          field("Name of the new key", input({ name: "name", required: true })),
          field("Expires", input({ name: "expiry", type: "date" }))),
        h("div.row", submit("Create key")))),
  ];

  return { load, draw };
}

function usageCard({ data, problem }, place) {
  const group = groupOf(place), figure = (title, name) => ({ title, class: "number", cell: (row) => count(row[name]) });
  const save = () => download(usagePath(place), "usage.csv", { group_by: group, format: "csv" });
  return card("Usage, last 30 days", button("Download CSV", save),
    filters(place, field("Group by", select({ name: "by", value: group }, GROUPS))),
    problem ? note("bad", problem) : table({
      label: "Usage", rows: data, key: (row) => row[group], empty: "No job has ended in that time.",
      columns: [
        { title: group, cell: (row) => row[group] }, figure("Jobs", "jobs"),
        figure("Input", "input_tokens"), figure("Cached", "cached_tokens"), figure("Output", "output_tokens"),
      ],
    }));
}

function keyTable(rows) {
  const revoke = (key) => async () =>
    (await confirm({ title: `Revoke ${key.name}?`, text: "This cannot be undone.", action: "Revoke key" })) && remove(`/admin/keys/${key.id}`);
  return table({
    label: "Keys", rows, key: (key) => key.id, empty: "There are none. Keys in the policy are not listed.",
    columns: [
      { title: "Name", cell: (key) => key.name },
      { title: "Tenant", cell: (key) => key.tenant },
      { title: "Status", cell: (key) => (key.status === "active" && key.expires_at ? `until ${date(key.expires_at)}` : key.status) },
      { title: "", class: "actions", cell: (key) => button("Revoke", revoke(key), { about: key.name, disabled: key.status !== "active" }) },
    ],
  });
}
