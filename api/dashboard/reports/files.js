// The tenant's stored files.

import { h } from "../shell/dom.js";
import { bytes, date, dateTime } from "../shell/format.js";
import { cursor, filters, link, pager } from "../shell/navigation.js";
import { confirm } from "../shell/notices.js";
import { download, getCached, orProblem, remove } from "../shell/service.js";
import { button, card, field, note, select, table } from "../shell/widgets.js";

const PAGE_SIZE = 15;
// For each purpose: its name, and what deleting such a file means.
const KINDS = {
  table: ["Table", "Reports that were made from it have their own copies, and stay."],
  report: ["Report's input", "It holds a report's table and prompt, so that report goes with it."],
  batch: ["Batch's requests", "A batch that is running goes on, but cannot be retried."],
  batch_output: ["Results or errors", "The report or batch that it belongs to loses these rows."],
};

export const loadFiles = (place) => orProblem(getCached("/v1/files", { limit: PAGE_SIZE, after: cursor(place), purpose: place.query.kind }));

// A file of results is named after its batch, and leads there.
function name({ filename, purpose }) {
  const [batch] = (purpose === "batch_output" && filename.match(/^batch_[0-9a-f]+/)) || [];
  return batch ? link(["reports", batch], {}, filename) : filename;
}

function kind({ filename, purpose }) {
  if (purpose !== "batch_output") return KINDS[purpose][0];
  return filename.endsWith("_errors.jsonl") ? "Errors" : "Results";
}

function actions(file, composer) {
  const about = `${file.filename} of ${dateTime(file.created_at)}`, path = `/v1/files/${file.id}`;
  const question = { title: `Delete ${about}?`, text: KINDS[file.purpose][1], action: "Delete file" };
  return [
    file.purpose === "table" && button("Use", () => composer.use(file), { about: `${about} for a new report` }),
    button("Download", () => download(`${path}/content`, file.filename), { about }),
    button("Delete", async () => (await confirm(question)) && remove(path), { about, class: "danger" }),
  ];
}

export function fileList(list, place, composer) {
  if (list.problem) return card("Files", null, note("bad", list.problem));
  const kinds = Object.entries(KINDS).map(([purpose, [label]]) => [purpose, label]);
  return card("Files", h("span.quiet", `${bytes(list.stored_bytes)} used of ${bytes(list.max_stored_bytes)}`),
    filters(place, field("Kind", select({ name: "kind", value: place.query.kind }, [["", "Any"], ...kinds]))),
    table({
      label: "Files", rows: list.data, key: (file) => file.id,
      columns: [
        { title: "Name", class: "wide", cell: name },
        { title: "Kind", width: "8.5rem", cell: kind },
        { title: "Size", width: "6rem", cell: (file) => bytes(file.bytes) },
        { title: "Created", width: "9.5rem", cell: (file) => dateTime(file.created_at) },
        { title: "Kept until", width: "7rem", cell: (file) => date(file.expires_at) },
        { title: "", width: "15.5rem", class: "actions", cell: (file) => actions(file, composer) },
      ],
    }),
    pager(place, list));
}
