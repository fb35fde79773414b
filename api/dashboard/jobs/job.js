// One job: its state and controls, its inputs with their answers, and what has happened to it.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { clock, count, date, dateTime, duration, shortId } from "../shell/format.js";
import { link } from "../shell/navigation.js";
import { confirm, inform } from "../shell/notices.js";
import { post, remove } from "../shell/service.js";
import { button, card, facts, note, table } from "../shell/widgets.js";
import { exchange } from "./exchange.js";
import { startJob } from "./prompt.js";
import { isScheduled, lane, ran, status, waited } from "./labels.js";

// `listQuery` has the filters and page of the list that its user came from.
export function jobPage({ open, timeline, inputs }, place, listQuery) {
  const { job, now, why_waiting: why } = timeline;
  const expiry = !isScheduled(job, now) && ` It expires in ${duration(job.expires_at - now)}.`;
  return h("div.stack", { key: job.id, id: "job" },
    h("section.card.stack",
      h("div.row.heading", h("span.grow", link(["jobs"], listQuery, "← All jobs")), controls(job, open)),
      h("div.row", h("h2.mono", job.id), status(job, now)),
      summary(job, now),
      why && note("warn", why, expiry),
      job.error && note(job.status === "cancelled" ? null : "bad", job.error.message)),
    open.isOwn ? exchange({ job, inputs, open }, place) : note(null, "Only its own tenant can read its inputs and output."),
    history(timeline));
}

// Each button has its own place, whatever the job's status.
function controls(job, { path, isOwn }) {
  const about = `job ${shortId(job.id)}`, hasEnded = job.finished_at !== null;
  const isDeadLetter = job.error?.code === "dead_letter";
  async function cancel() {
    const text = `It is ${job.tenant}'s, in the ${job.lane} lane. What it has written so far is kept.`;
    if (await confirm({ title: `Cancel ${about}?`, text, action: "Cancel job" })) await post(`${path}/cancel`);
  }
  const retry = () => startJob(`${isOwn ? path : `/admin/dead-letters/${job.id}`}/retry`, {}, `The retry of ${about}`);
  async function erase() {
    if (!(await confirm({ title: `Delete ${about}?`, text: "Its answer cannot be read again.", action: "Delete job" }))) return;
    await remove(path);
    inform(`Deleted ${about}.`);
    go(["jobs"]);
  }
  return [
    button("Cancel", cancel, { about, disabled: hasEnded }),
    button("Retry", retry, { about, disabled: !(isOwn ? hasEnded : isDeadLetter) }),
    isOwn && button("Delete", erase, { about, class: "danger" }),
  ];
}

function summary(job, now) {
  const { usage } = job;
  return facts([
    ["Model", job.model],
    ["Route", job.url],
    ["Lane", [lane(job), `, priority ${job.priority}`]],
    ["Tenant", job.tenant],
    ["Sent", dateTime(job.created_at)],
    job.start_at && ["Scheduled for", dateTime(job.start_at)],
    ["Waited", waited(job, now)],
    ["Ran", ran(job, now)],
    ["Tokens", usage && `${count(usage.prompt_tokens)} in, ${count(usage.completion_tokens)} out`],
    job.retry_of && ["Retry of", link(["jobs", job.retry_of], {}, shortId(job.retry_of))],
    job.batch_id && ["Batch", link(["reports", job.batch_id], {}, shortId(job.batch_id))],
  ]);
}

function history({ job, moments }) {
  const when = ({ at }) => (date(at) === date(job.created_at) ? clock(at) : dateTime(at));
  return card("Timeline", null, table({
    label: "Timeline", rows: moments,
    columns: [
      { title: "Event", cell: (each) => (each.lane ? `moved to ${each.lane}` : each.event.replace("_", " ")) },
      { title: "Time", cell: when },
      { title: "After", width: "6rem", cell: (each) => duration(each.at - job.created_at) },
      { title: "Worker", class: "mono wide", cell: (each) => each.worker ?? "" },
    ],
  }));
}
