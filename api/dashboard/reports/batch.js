// Starts a batch from a file in the Batch API's format, and shows one batch.

import { h } from "../shell/dom.js";
import { count, shortId } from "../shell/format.js";
import { link } from "../shell/navigation.js";
import { download } from "../shell/service.js";
import { button, card, facts, field, form, input, note, submit, table } from "../shell/widgets.js";
import { rethrowInPageWords, timeFields, timesOf } from "./forms.js";
import { cancelButton, commonFacts, hasEnded, isPartial, nameOf, progress, start, state, tally, titleOf } from "./progress.js";

const SAMPLE_BYTES = 1 << 22;
const USUAL_ROUTE = "/v1/chat/completions";

// The routes that a file's lines name, the commonest first, so that a line with a wrong one gets the
// blame. Of two that are as common, the later comes first.
async function routesIn(file) {
  // Without its zero bytes, UTF-16 reads as ASCII. What else is wrong with a file, the service will say.
  const text = (await file.slice(0, SAMPLE_BYTES).text()).replaceAll("\0", "").replaceAll("\\/", "/");
  const named = [...text.matchAll(/"url"\s*:\s*"(?:\/v1)?(\/[\w/]+)"/g)].map(([, route]) => route);
  const groups = [...Map.groupBy(named, (route) => route)].reverse();
  return groups.sort(([, a], [, b]) => b.length - a.length).slice(0, 3).map(([route]) => route);
}

export function newBatch(uploader) {
  async function onsubmit({ file, ...values }, element) {
    const times = timesOf(values), routes = await routesIn(file), { id } = await uploader.send(file);
    for (const endpoint of [...routes, USUAL_ROUTE]) {
      try {
        await start("/v1/batches", { input_file_id: id, endpoint, ...times }, `The batch of ${file.name}`);
        return element.reset();
      } catch (error) {
        // The service knows which routes there are.
        if (error.param !== "endpoint") rethrowInPageWords(error);
      }
    }
  }
  return card("New batch", null, form({ onsubmit },
    h("div.columns",
      field("File of requests", input({ name: "file", type: "file", required: true }),
        "JSON Lines, in the format of OpenAI's Batch API. For a table, make a report."),
      timeFields()),
    h("div.row", submit("Start batch")),
    uploader.draw()));
}

function actions(batch, deleted) {
  const { completed, failed } = batch.request_counts, path = `/v1/batches/${batch.id}`, about = titleOf(batch);
  const stem = nameOf(batch).replace(/\.\w+$/, "");
  const file = (label, kind, name, isThere, props) =>
    button(label, () => download(`${path}/${kind}`, `${stem}-${name}.jsonl`), { about, disabled: !isThere || deleted[kind], ...props });
  return h("div.row.buttons",
    file("Download results", "output", "results", completed && !isPartial(batch), { class: "primary" }),
    file("Download partial", "output", "results-partial", completed && isPartial(batch)),
    file("Download errors", "errors", hasEnded(batch) ? "errors" : "errors-partial", failed),
    button("Retry unanswered", () => start(`${path}/retry`, {}, `The retry of ${nameOf(batch)}`), {
      about, disabled: !batch.error_file_id || deleted.errors || deleted.input,
    }));
}

function errorTable(place, rows) {
  return rows?.length > 0 && table({
    label: "Errors", rows,
    columns: [{ title: place, width: "20%", cell: ([where]) => where }, { title: "Error", class: "wide", cell: ([, error]) => error }],
  });
}

// An admin's view of another tenant's batch has neither `deleted` nor `failedRows`.
export function batchPage({ batch, deleted, failedRows }, { queue }) {
  const { failed } = tally(batch), shown = failedRows?.value?.length;
  return card([nameOf(batch), " ", state(batch, queue.now)], cancelButton(batch),
    progress(batch, queue.now),
    deleted && actions(batch, deleted),
    facts([
      batch.tenant && ["Tenant", batch.tenant], ["Route", batch.endpoint], ...commonFacts(batch), ["Id", h("code", batch.id)],
      batch.retry_of && ["Retry of", link(["reports", "batches", batch.retry_of], {}, shortId(batch.retry_of))],
    ]),
    deleted?.output && note("warn", "The file of results has been deleted, or has expired."),
    deleted?.errors && note("warn", "The file of errors has been deleted, or has expired, so those rows cannot be shown or retried."),
    deleted?.input && note("warn", "The file of requests has been deleted, or has expired, so no row can be retried."),
    failedRows?.error && note("warn", `The errors cannot be shown. ${failedRows.error.message}`),
    errorTable("Line", batch.errors?.data.map((each) => [each.line, each.message])),
    errorTable("Row", failedRows?.value),
    failed > shown && h("p.quiet", `These are ${count(shown)} of the ${count(failed)} errors. The download has them all.`));
}
