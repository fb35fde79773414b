// The list of reports and the list of batches, which are searched and paged alike.

import { go } from "../shell/address.js";
import { dateTime } from "../shell/format.js";
import { cursor, filters, link, pager } from "../shell/navigation.js";
import { get } from "../shell/service.js";
import { button, card, field, input, select, table } from "../shell/widgets.js";
import { cancelButton, deadline, nameOf, pathOf, progress, state } from "./progress.js";

const PAGE_SIZE = 10;

const isEveryone = ({ query, queue }) => queue.admin && query.whose === "all";
const page = (place) => ({ limit: PAGE_SIZE, after: cursor(place) });

// The start of a day, `later` days on, in the user's time zone.
function midnight(day, later = 0) {
  const time = new Date(`${day}T00:00`);
  // A year that is still being typed is far in the past.
  return time.getFullYear() > 2000 ? time.setDate(time.getDate() + later) / 1000 : null;
}

const search = ({ query }) => ({ filename: query.name?.trim(), created_after: midnight(query.from), created_before: midnight(query.to, 1) });
const isSearch = (place) => Object.values(search(place)).some(Boolean);

export const loadReports = (place) => get("/v1/reports", { ...page(place), ...search(place) });

export const loadBatches = (place) => isEveryone(place)
  ? get("/admin/batches", { ...page(place), tenant: place.query.tenant })
  : get("/v1/batches", { ...page(place), ...search(place), is_report: "false" });

const searchFields = ({ query }) => [
  field("File name", input({ name: "name", type: "search", maxlength: 255, value: query.name })),
  field("From", input({ name: "from", type: "date", max: "2999-12-31", value: query.from })),
  field("To", input({ name: "to", type: "date", max: "2999-12-31", value: query.to })),
];

function rows(label, list, place, empty) {
  const { now } = place.queue, withTenant = label === "Batches" && isEveryone(place);
  return [
    table({
      label, rows: list.data, key: (batch) => batch.id, empty: isSearch(place) ? "None matches this search." : empty,
      columns: [
        { title: withTenant ? "Batch" : "File", class: "wide", cell: (batch) => link(pathOf(batch), {}, nameOf(batch)) },
        withTenant && { title: "Tenant", width: "8rem", cell: (batch) => batch.tenant },
        { title: "Created", width: "9.5rem", cell: (batch) => dateTime(batch.created_at) },
        { title: "Status", width: "8.5rem", cell: (batch) => state(batch, now) },
        { title: "Deadline", width: "9.5rem", cell: deadline },
        { title: "Progress", width: "28%", class: "wide", cell: (batch) => progress(batch, now) },
        { title: "", width: "5.5rem", class: "actions", cell: cancelButton },
      ],
    }),
    pager(place, list),
  ];
}

export function reportList(list, place) {
  return card("Reports", button("New report", () => go(["reports", "new"]), { class: "primary" }),
    filters(place, searchFields(place)),
    rows("Reports", list, place, "A report asks a model about each row of a table, and gives you the table back with the answers. There are none yet."));
}

export function batchList(list, place) {
  return card("Batches", null,
    filters(place,
      place.queue.admin && field("Whose batches", select({ name: "whose", value: place.query.whose }, [["", "Mine"], ["all", "Everyone's"]])),
      isEveryone(place) && field("Tenant", input({ name: "tenant", value: place.query.tenant, placeholder: "Any" })),
      !isEveryone(place) && searchFields(place)),
    rows("Batches", list, place));
}
