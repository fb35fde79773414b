// The job that the address names: its timeline, its prompt, and its answer as it comes.

import { byId, show } from "./dom.js";
import { events, get } from "./service.js";
import { story } from "./views.js";

let open = null;

export function closeJob() {
  open?.closed.abort();
  open = null;
  byId("job").hidden = true;
  byId("prompt").textContent = byId("answer").textContent = "";
}

export async function openJob(isAdmin) {
  closeJob();
  if (location.hash.length < 2) return;
  const path = `/jobs/${encodeURIComponent(location.hash.slice(1))}`;
  const job = (open = { path, isOwn: true, closed: new AbortController() });
  const timeline = await get(`/v1${path}/timeline?prompt=true`).catch((error) => {
    if (error.status !== 404 || !isAdmin) throw error;
    job.isOwn = false;
    return get(`/admin${path}/timeline`);
  });
  if (job !== open) return;
  draw(job, timeline);
  byId("prompt").textContent = timeline.prompt ?? "It is no longer stored.";
  byId("texts").hidden = !job.isOwn;
  byId("job").hidden = false;
  byId("job").scrollIntoView({ block: "nearest" });
  if (job.isOwn) follow(job);
}

export async function refreshJob() {
  const job = open;
  if (!job?.isLive) return;
  const timeline = await get(`${job.isOwn ? "/v1" : "/admin"}${job.path}/timeline`);
  if (job === open) draw(job, timeline);
}

function draw(job, timeline) {
  job.isLive = timeline.job.finished_at === null;
  show(byId("story"), story(timeline, job.isOwn));
}

// Shows the first choice. After a lost connection it reads the stream again from its start.
async function follow(job) {
  const box = byId("answer");
  while (job === open) {
    const text = new Text();
    try {
      for await (const [name, data] of events(`/v1${job.path}/events`, job.closed.signal)) {
        if (name === "done") return;
        if (name !== "delta" || data.index) continue;
        if (!text.parentNode) box.replaceChildren(text);
        const calls = (data.tool_calls ?? []).map(({ function: f }) => (f.name ?? "") + f.arguments);
        const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
        text.appendData(data.text + calls.join(""));
        if (isAtEnd && job.isLive) box.scrollTop = box.scrollHeight;
      }
    } catch (error) {
      if (error.status < 500) return;
    }
    await new Promise((wake) => setTimeout(wake, 2000));
  }
}
