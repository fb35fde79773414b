// Usage for a month or any range of days. The service counts days in UTC.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { count } from "../shell/format.js";
import { filters, pageOf, pager } from "../shell/navigation.js";
import { download, getCached, orProblem } from "../shell/service.js";
import { button, card, facts, field, form, input, note, select, table } from "../shell/widgets.js";
import { tenantFilter } from "./tenants.js";

const PAGE_SIZE = 31, MONTHS_KEPT = 14;
// Without it, Excel does not read a CSV file as UTF-8.
const BYTE_ORDER_MARK = "\uFEFF";
const GROUPS = new Map([["tenant", "Tenant"], ["key_name", "Key's name"], ["model", "Model"], ["lane", "Lane"], ["day", "Day"]]);
const COUNTS = [["jobs", "Jobs"], ["input_tokens", "Input tokens"], ["cached_tokens", "Of which cached"], ["output_tokens", "Output tokens"]];
const monthName = new Intl.DateTimeFormat(undefined, { month: "long", year: "numeric", timeZone: "UTC" });

// The months that the service keeps, from this one back.
function months(now) {
  const today = new Date(1000 * now);
  const day = (back, dayOfMonth) => new Date(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back, dayOfMonth));
  const text = (when) => when.toISOString().slice(0, 10);
  return Array.from({ length: MONTHS_KEPT }, (_, back) => ({ name: monthName.format(day(back, 1)), start: text(day(back, 1)), end: text(day(back - 1, 0)) }));
}

// The report that the address asks for.
function wanted({ query, queue }) {
  const [thisMonth] = months(queue.now), { start = thisMonth.start, end = thisMonth.end } = query;
  const choices = [...GROUPS.keys()].filter((each) => queue.admin || each !== "tenant");
  const by = choices.includes(query.by) ? query.by : choices[0];
  // Two tenants may each have a key of one name.
  const groups = queue.admin && by === "key_name" ? ["tenant", by] : [by];
  const asked = { start, end, group_by: groups.join(), tenant: queue.admin && query.tenant };
  return { path: queue.admin ? "/admin/usage" : "/v1/usage", asked, choices, by, groups };
}

export function loadUsage(place) {
  const { path, asked } = wanted(place);
  return orProblem(getCached(path, asked));
}

// `tenants` is given for an admin.
export function usageCard({ data: rows, problem }, place, tenants) {
  const { path, asked, choices, by, groups } = wanted(place);
  const save = () => download(path, `usage-${asked.start}-${asked.end}.csv`, { ...asked, format: "csv" }, BYTE_ORDER_MARK);
  return card("Usage", button("Download CSV", save, { disabled: Boolean(problem) }),
    h("div.usage-choices",
      period(place, asked),
      filters(place,
        tenants && tenantFilter(place, tenants.data),
        field("By", select({ name: "by", value: by }, choices.map((each) => [each, GROUPS.get(each)]))))),
    problem ? note("bad", problem) : report(rows, groups, place),
    h("p.quiet", "A job counts on the day that it ends. Days are in UTC."));
}

function period(place, { start, end }) {
  const all = months(place.queue.now), shown = all.find((each) => each.start === start && each.end === end);
  const show = (range) => go(place.path, { ...place.query, after: null, start: range.start, end: range.end });
  const onchange = ({ target }) => show(all.find((each) => each.start === target.value));
  // A date is sent with the button, since it changes with each digit that is typed.
  function onsubmit(range) {
    if (range.start > range.end) throw new Error("The first day is after the last.");
    show(range);
  }
  const day = (label, name, value) => field(label, input({ name, value, type: "date", required: true, max: "2999-12-31" }));
  const options = all.map((each) => [each.start, each.name]);
  return form({ onsubmit },
    h("div.filters",
      field("Month", select({ value: shown?.start ?? "", onchange }, shown ? options : [["", "other days"], ...options])),
      day("First day", "start", start), day("Last day", "end", end), h("button", { type: "submit" }, "Show")));
}

function report(rows, groups, place) {
  const page = pageOf(rows.map((row, index) => ({ ...row, id: String(index) })), place, PAGE_SIZE);
  return [
    h("div.totals", facts(COUNTS.map(([name, title]) => [title, count(rows.reduce((sum, row) => sum + row[name], 0))]))),
    table({
      label: "Usage", rows: page.data, key: (row) => JSON.stringify(groups.map((each) => row[each])), empty: "No job ended on those days.",
      columns: [
        ...groups.map((name) => ({ title: GROUPS.get(name), class: "wide", cell: (row) => (name === "key_name" ? keyName(row[name]) : row[name]) })),
        ...COUNTS.map(([name, title]) => ({ title, width: "13%", class: "number", cell: (row) => count(row[name]) })),
      ],
    }),
    pager(place, page),
  ];
}

function keyName(name) {
  if (name === null) return h("span.quiet", "no key");
  return /^sha256:\w{8}$/.test(name) ? ["a key in the policy ", h("span.quiet.mono", name)] : name;
}
