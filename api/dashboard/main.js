// Keeps the page current, and carries out what is clicked.

import { byId, make, show } from "./dom.js";
import { closeJob, openJob, refreshJob } from "./job.js";
import { get, key, post } from "./service.js";
import * as views from "./views.js";

const REFRESH_MS = 1500;
const page = document.querySelector("main");
let isAdmin = false, after = null, lastShown = null, turn = 0;

function tell(id, message) {
  byId(id).textContent = message ?? "";
  byId(id).hidden = !message;
}

function jobsPath() {
  const query = new URLSearchParams({ limit: 15 });
  for (const [name, value] of [["status", byId("status").value], ["lane", byId("lane").value], ["after", after]])
    if (value) query.set(name, value);
  return `${byId("scope").value}?${query}`;
}

async function load() {
  const mine = ++turn;
  const queue = await get("/v1/queue");
  if (!queue.admin) byId("scope").selectedIndex = 0;
  const [jobs, batches] = await Promise.all([get(jobsPath()), get("/v1/batches?limit=5"), refreshJob()]);
  if (mine !== turn) return;
  isAdmin = queue.admin;
  lastShown = jobs.last_id;
  byId("who").textContent = `${queue.tenant}${isAdmin ? " (admin)" : ""} · policy ${queue.policy}`;
  show(byId("models"), queue.models.map((each) => views.model(each, isAdmin)));
  show(byId("jobs"), views.jobs(jobs, queue.now, byId("scope").selectedIndex > 0));
  show(byId("batches"), views.batches(batches));
  show(byId("try-model"), queue.models.map((each) => make("option", each.model)));
  const hidden = {
    "try-model": queue.models.length < 2, scope: !isAdmin, "sign-in": true, "sign-out": !key.get(),
    "first-page": !after, "next-page": !jobs.has_more,
  };
  for (const [id, value] of Object.entries(hidden)) byId(id).hidden = value;
  tell("outage", !queue.broker_up && "The broker is not answering, so this may be out of date.");
  if (page.hidden) {
    page.hidden = false;
    await openJob(isAdmin).catch((error) => tell("problem", error.message));
  }
}

async function refresh() {
  try {
    await load();
  } catch (error) {
    if (error.status === 401) return askForKey(key.get() && error.message);
    if (error.status === 400) after = null;
    tell("outage", `This may be out of date: ${error.status ? error.message : "the server is not answering."}`);
  }
}

function askForKey(why) {
  turn++;
  key.forget();
  closeJob();
  after = null;
  for (const id of ["models", "jobs", "batches", "story", "who"]) byId(id).replaceChildren();
  page.hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  tell("outage", null);
  tell("problem", why);
}

// After whatever a person does, the page is refreshed, or says why that failed.
function on(target, name, work) {
  target.addEventListener(name, async (event) => {
    if (name === "submit") event.preventDefault();
    tell("problem", null);
    try {
      if ((await work(event)) !== false) await refresh();
    } catch (error) {
      tell("problem", error.message);
    }
  });
}

on(page, "click", async ({ target }) => {
  const { path, question } = target.dataset;
  if (!path || (question && !confirm(question))) return false;
  const answer = await post(path);
  if (path.endsWith("/retry")) location.hash = answer.id;
});

on(byId("try"), "submit", async () => {
  const content = byId("try-prompt").value;
  const [url, asked] = byId("try-chat").checked
    ? ["/v1/chat/completions", { messages: [{ role: "user", content }] }]
    : ["/v1/completions", { prompt: content }];
  const body = { ...asked, model: byId("try-model").value, max_tokens: byId("try-tokens").valueAsNumber };
  location.hash = (await post("/v1/jobs", { url, body, lane: byId("try-lane").value })).id;
});

on(byId("sign-in"), "submit", () => {
  const given = byId("key").value.trim();
  if (!/^[!-~]+$/.test(given)) throw new Error("A key is printable ASCII, without spaces.");
  key.set(given);
  byId("key").value = "";
});
on(byId("sign-out"), "click", () => askForKey());
on(byId("find"), "submit", () => void (location.hash = byId("job-id").value.trim()));
on(window, "hashchange", () => openJob(isAdmin));
on(byId("next-page"), "click", () => void (after = lastShown));
on(byId("first-page"), "click", () => void (after = null));
for (const id of ["status", "lane"]) on(byId(id), "change", () => void (after = null));
on(byId("scope"), "change", () => {
  const scope = byId("scope").selectedIndex;
  after = null;
  byId("status").value = byId("lane").value = "";
  byId("status").hidden = byId("lane").hidden = scope === 2;
  for (const option of byId("status").options) option.disabled = scope === 1 && option.index > 2;
});

do {
  if (!document.hidden && byId("sign-in").hidden) await refresh();
} while (await new Promise((wake) => setTimeout(wake, REFRESH_MS, true)));
