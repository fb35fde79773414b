// How far a report or a batch has come, in words and as a bar. A report is a batch with more fields.

import { h } from "../shell/dom.js";
import { count, dateTime, duration, plural, shortId } from "../shell/format.js";
import { confirm } from "../shell/notices.js";
import { postAndOpen } from "../shell/outbox.js";
import { post } from "../shell/service.js";
import { badge, button } from "../shell/widgets.js";

const STATES = {
  validating: ["Checking", "busy"], in_progress: ["Running", "busy"], finalizing: ["Finishing", "busy"], cancelling: ["Cancelling", "busy"],
  completed: ["Finished", "good"], cancelled: ["Cancelled"], expired: ["Ran out of time", "warn"], failed: ["Failed", "bad"],
};

export const hasEnded = (batch) => ["completed", "failed", "expired", "cancelled"].includes(batch.status);
export const isPartial = (batch) => batch.status !== "completed";
export const nameOf = (batch) => batch.input_filename ?? shortId(batch.id);
// Two may have one file name.
export const titleOf = (batch) => `${batch.is_report ? "the report on" : "the batch"} ${nameOf(batch)} of ${dateTime(batch.created_at)}`;

// `stopped` rows were cancelled or ran out of time. Until a report has its summary, only its
// requests are counted, and rows with one prompt share a request.
export function tally({ summary, request_counts: counts, unfinished_counts: { cancelled, expired }, is_report }) {
  if (summary) return { noun: "row", total: summary.rows - summary.skipped, answered: summary.answered, failed: summary.failed, stopped: summary.not_run };
  const stopped = cancelled + expired;
  return { noun: is_report ? "prompt" : "row", total: counts.total, answered: counts.completed, failed: counts.failed - stopped, stopped };
}

const isWaiting = (batch, now) => batch.status === "in_progress" && batch.start_at > now;

export function state(batch, now) {
  const { answered, failed } = tally(batch);
  if (batch.status === "completed" && failed) return answered ? badge("Some rows failed", "warn") : badge("All rows failed", "bad");
  return isWaiting(batch, now) ? badge("Scheduled") : badge(...STATES[batch.status]);
}

export function progress(batch, now) {
  const { noun, total, answered, failed, stopped } = tally(batch);
  const words = [
    total ? `${count(answered)} of ${plural(total, noun)} answered` : hasEnded(batch) ? "No row ran" : "Reading the rows",
    failed > 0 && `${count(failed)} failed`,
    stopped > 0 && `${count(stopped)} ${batch.status === "expired" ? "not run" : "cancelled"}`,
    isWaiting(batch, now) ? `starts ${dateTime(batch.start_at)}` : batch.eta_s > 0 && `about ${duration(batch.eta_s)} left`,
  ].filter(Boolean).join(" · ");
  const part = (name, rows) => h(`div.${name}`, { style: { width: `${(100 * rows) / (total || 1)}%` } });
  return h("div.progress",
    h("div.parts", { "aria-hidden": true }, part("answered", answered), part("failed", failed), part("stopped", stopped)),
    h("div.quiet", words));
}

export function deadline(batch) {
  if (!batch.finish_by) return null;
  const verdict = hasEnded(batch)
    ? badge(...(batch.on_track ? ["Met", "good"] : ["Missed", "bad"]))
    : batch.on_track === null ? badge("No forecast") : badge(...(batch.on_track ? ["On track", "good"] : ["Behind", "bad"]));
  return h("span", dateTime(batch.finish_by), " ", batch.status !== "cancelled" && verdict);
}

// The facts that reports and batches share, for `facts`.
export const commonFacts = (batch) => [
  ["Model", batch.model],
  ["Created", dateTime(batch.created_at)],
  batch.start_at && ["Start", dateTime(batch.start_at)],
  batch.finish_by && ["Deadline", deadline(batch)],
  [hasEnded(batch) ? "Ended" : "Expected to end", dateTime(hasEnded(batch) ? batch[`${batch.status}_at`] : batch.expected_end_at)],
  ["Tokens", `${count(batch.usage.input_tokens)} in, ${count(batch.usage.output_tokens)} out`],
];

export function cancelButton(batch) {
  // Only an admin's view of a batch names its tenant.
  const about = titleOf(batch), path = `${batch.tenant ? "/admin" : "/v1"}/batches/${batch.id}/cancel`;
  const action = batch.is_report ? "Cancel report" : "Cancel batch";
  const question = { title: `Cancel ${about}?`, text: "The rows that have finished keep their answers. The others will not run.", action };
  const disabled = !["validating", "in_progress"].includes(batch.status);
  return button("Cancel", async () => (await confirm(question)) && post(path), { about, disabled });
}

export const pathOf = (batch) => (batch.is_report && !batch.tenant ? ["reports", batch.id] : ["reports", "batches", batch.id]);

// Makes a report or a batch, and opens it. A report's table is read first, which may take long.
export const start = (path, body, what) => postAndOpen(path, body, what, pathOf, { isSlow: path.startsWith("/v1/reports") });
