// What the list and a job's own page say alike about a job.

import { h } from "../shell/dom.js";
import { duration } from "../shell/format.js";
import { badge } from "../shell/widgets.js";

const TONES = { running: "busy", completed: "good", failed: "bad", expired: "bad", cancelled: "warn" };

export const isScheduled = (job, now) => job.status === "queued" && job.start_at > now;
export const status = (job, now) => badge(isScheduled(job, now) ? "scheduled" : job.status, TONES[job.status]);
export const lane = (job) => h("span.lane-name", { class: job.lane }, job.lane);

// A job with a `start_at` waits only from then.
export function waited(job, now) {
  const seconds = (job.started_at ?? job.finished_at ?? now) - Math.max(job.created_at, job.start_at ?? 0);
  return duration(seconds < 0 && !job.started_at ? null : seconds);
}

export const ran = (job, now) => duration(job.started_at && (job.finished_at ?? now) - job.started_at);
