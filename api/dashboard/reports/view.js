// The list of batches at #/reports, and one batch at #/reports/ID.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { count, dateTime, duration, shortId } from "../shell/format.js";
import { cursor, filters, link, pager } from "../shell/navigation.js";
import { confirm } from "../shell/notices.js";
import { postOnce } from "../shell/outbox.js";
import { download, get, lines, post, upload } from "../shell/service.js";
import { button, card, facts, field, form, input, meter, select, submit, table } from "../shell/widgets.js";

const ERRORS_SHOWN = 10;

export function reportsView() {
  return {
    load: (place) => (place.path[1] ? loadBatch(place) : loadList(place)),
    draw: (data, place) => (place.path[1] ? batchPage(data) : [newBatch(), batchList(data, place)]),
  };
}

const isEveryone = ({ query, queue }) => queue.admin && query.whose === "all";

function loadList(place) {
  const page = { limit: 5, after: cursor(place) };
  return isEveryone(place) ? get("/admin/batches", { ...page, tenant: place.query.tenant }) : get("/v1/batches", page);
}

async function loadBatch({ path, queue }) {
  const own = `/v1/batches/${encodeURIComponent(path[1])}`, failedRows = [];
  const batch = await get(own).catch((error) => {
    if (error.status !== 404 || !queue.admin) throw error;
    return get(own.replace("/v1", "/admin"));
  });
  // Only an admin's view of a batch names its tenant.
  if (!batch.tenant && batch.request_counts.failed)
    for await (const line of lines(`${own}/errors`)) if (failedRows.push(JSON.parse(line)) >= ERRORS_SHOWN) break;
  return { batch, failedRows };
}

async function start(path, body, what) {
  go(["reports", (await postOnce(path, body, what)).id]);
}

function newBatch() {
  async function onsubmit({ file }, element) {
    // Without its zero bytes, UTF-16 reads as ASCII. What is wrong with a file, the service will say.
    const head = (await file.slice(0, 1 << 22).text()).replaceAll("\0", "").replaceAll("\\/", "/");
    const endpoint = head.match(/"url"\s*:\s*"(\/[\w/]+)"/)?.[1] ?? "/v1/chat/completions";
    const { id } = await upload("/v1/files", { purpose: "batch", file });
    await start("/v1/batches", { input_file_id: id, endpoint, completion_window: "24h" }, `The batch of ${file.name}`);
    element.reset();
  }
  return card("New batch", null, form({ onsubmit },
    field("A JSON Lines file of requests", input({ name: "file", type: "file", required: true })),
    h("div.row", submit("Start batch"))));
}

function progress({ status, request_counts: { total, completed, failed }, eta_s }) {
  return [
    meter(total && (completed + failed) / total, { label: "Rows done" }),
    h("div.quiet",
      `${status.replace("_", " ")}: ${count(completed)} of ${count(total)} rows`,
      failed > 0 && `, ${count(failed)} failed`,
      eta_s > 0 && `, about ${duration(eta_s)} left`),
  ];
}

function cancelButton(batch) {
  const about = `batch ${shortId(batch.id)}`, path = `${batch.tenant ? "/admin" : "/v1"}/batches/${batch.id}/cancel`;
  const question = { title: `Cancel ${about}?`, text: "Its remaining rows will not run.", action: "Cancel batch" };
  const disabled = !["validating", "in_progress"].includes(batch.status);
  return button("Cancel", async () => (await confirm(question)) && post(path), { about, disabled });
}

function batchList(list, place) {
  return card("Batches", null,
    place.queue.admin && filters(place,
      field("Whose batches", select({ name: "whose", value: place.query.whose }, [["", "Mine"], ["all", "Everyone's"]])),
      isEveryone(place) && field("Tenant", input({ name: "tenant", value: place.query.tenant, placeholder: "Any" }))),
    table({
      label: "Batches", rows: list.data, key: (batch) => batch.id,
      columns: [
        { title: "Batch", width: "8rem", class: "mono", cell: (batch) => link(["reports", batch.id], {}, shortId(batch.id)) },
        isEveryone(place) && { title: "Tenant", width: "8rem", cell: (batch) => batch.tenant },
        { title: "Progress", class: "wide", cell: progress },
        { title: "", width: "6rem", class: "actions", cell: cancelButton },
      ],
    }),
    pager(place, list));
}

function batchPage({ batch, failedRows }) {
  const { completed, failed } = batch.request_counts, path = `/v1/batches/${batch.id}`;
  const file = (label, kind, rows) => button(label, () => download(`${path}/${kind}`, `${batch.id}.${kind}.jsonl`), { disabled: !rows });
  const retry = () => start(`${path}/retry`, {}, `The retry of batch ${shortId(batch.id)}`);
  const problems = [
    ...(batch.errors?.data ?? []).map((each) => [each.line && `line ${each.line}`, each.message]),
    ...failedRows.map((row) => [row.custom_id, (row.error ?? row.response.body.error).message]),
  ];
  return card(batch.id, cancelButton(batch),
    progress(batch),
    facts([
      batch.tenant && ["Tenant", batch.tenant], ["Model", batch.model], ["Route", batch.endpoint], ["Started", dateTime(batch.created_at)],
      ["Tokens", `${count(batch.usage.input_tokens)} in, ${count(batch.usage.output_tokens)} out`],
    ]),
    !batch.tenant && h("div.row",
      file("Download results", "output", completed),
      file("Download errors", "errors", failed),
      button("Retry failed rows", retry, { disabled: !batch.error_file_id })),
    problems.length > 0 && table({
      label: "Errors", rows: problems,
      columns: [{ title: "Row", width: "25%", cell: ([row]) => row }, { title: "Error", class: "wide", cell: ([, error]) => error }],
    }));
}
