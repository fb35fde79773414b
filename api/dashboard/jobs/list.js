// The list of jobs, its filters, and Find.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { clock, count, date, dateTime, LANES, shortId } from "../shell/format.js";
import { cursor, filters, link, pager } from "../shell/navigation.js";
import { get } from "../shell/service.js";
import { card, field, form, input, select, submit, table } from "../shell/widgets.js";
import { lane, ran, status, waited } from "./labels.js";

const PAGE_SIZE = 20;
const STATUSES = ["queued", "running", "completed", "failed", "cancelled", "expired"];
const SCOPES = [["", "Mine"], ["all", "Everyone's"], ["dead", "Dead letters"]];

const scopeOf = ({ query, queue }) => (queue.admin && query.whose) || "";

export function loadJobs(place) {
  const { status, lane, tenant } = place.query, page = { limit: PAGE_SIZE, after: cursor(place) };
  if (scopeOf(place) === "dead") return get("/admin/dead-letters", page);
  if (scopeOf(place) === "all") return get("/admin/jobs", { ...page, status, lane, tenant: tenant?.trim() });
  return get("/v1/jobs", { ...page, status, lane, include_result: "false" });
}

// Takes the start of a job's id, or any whole id that is made from it, such as a response's.
async function find(text, isAdmin) {
  const given = text.trim().toLowerCase(), [digits] = given.match(/(?<=^|[_-])[0-9a-f]{6,32}$/) ?? [];
  if (!digits) throw new Error("Give a job's id, or at least six characters from its start.");
  if (/^batch_[0-9a-f]+$/.test(given)) return go(["reports", given]);
  const wanted = { id_prefix: `job_${digits}`, limit: 2 };
  const { data } = await (isAdmin ? get("/admin/jobs", wanted) : get("/v1/jobs", { ...wanted, include_result: "false" }));
  if (data.length !== 1) throw new Error(data.length ? "Several ids begin like that. Give more of it." : `No job's id begins with ${digits}.`);
  go(["jobs", data[0].id]);
}

function findBox({ queue }) {
  return form({ onsubmit: ({ id }) => find(id, queue.admin), class: "find" },
    h("div.row", input({ name: "id", class: "grow", required: true, placeholder: "Job id", "aria-label": "Job id" }), submit("Find")));
}

function filterBar(place) {
  const { query, queue } = place, scope = scopeOf(place);
  const choice = (label, name, options) => field(label, select({ name, value: query[name] }, options));
  return filters(place,
    queue.admin && choice("Whose jobs", "whose", SCOPES),
    scope !== "dead" && choice("Status", "status", [["", scope ? "Unfinished" : "Any"], ...STATUSES]),
    scope !== "dead" && choice("Lane", "lane", [["", "Any"], ...LANES]),
    scope === "all" && field("Tenant", input({ name: "tenant", value: query.tenant, placeholder: "Any" })));
}

export function jobList(list, place) {
  const { now } = place.queue, isMine = !scopeOf(place);
  const when = (at) => h("span", { title: dateTime(at) }, date(at) === date(now) ? clock(at) : date(at));
  const isFiltered = ["status", "lane", "tenant"].some((name) => place.query[name]);
  return card("Jobs", findBox(place),
    filterBar(place),
    table({
      label: "Jobs", rows: list.data, key: (job) => job.id, empty: isFiltered ? "No job matches." : "There are no jobs.",
      columns: [
        { title: "Job", width: "6.2rem", class: "mono", cell: (job) => link(["jobs", job.id], {}, shortId(job.id)) },
        { title: "Status", width: "6.4rem", cell: (job) => status(job, now) },
        { title: "Sent", width: "6.8rem", cell: (job) => when(job.created_at) },
        { title: "Model", class: "clipped", cell: (job) => h("span", { title: job.model }, job.model.split("/").at(-1)) },
        { title: "Lane", width: "5.8rem", cell: lane },
        { title: "Waited", width: "4.6rem", class: "number", cell: (job) => waited(job, now) },
        { title: "Ran", width: "4.6rem", class: "number", cell: (job) => ran(job, now) },
        isMine
          ? { title: "Tokens", width: "4.6rem", class: "number", cell: (job) => count(job.usage?.total_tokens) }
          : { title: "Tenant", width: "6rem", class: "clipped", cell: (job) => h("span", { title: job.tenant }, job.tenant) },
      ],
    }),
    pager(place, list));
}
