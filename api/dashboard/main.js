// Shows the view that the address names, and keeps it current.
//
// A view is a function that is called once for each sign-in, so nothing of one user is left for the
// next. It returns `load(place)`, which fetches data, `draw(data, place)`, which describes what to
// show and has no effects, and optionally `leave()`. A place is the address's `path` and `query`,
// and the reply of /v1/queue as `queue`.

import { jobsView } from "./jobs/view.js";
import { queueView } from "./queue/view.js";
import { reportsView } from "./reports/view.js";
import { redraw, updates } from "./shell/actions.js";
import { address, href } from "./shell/address.js";
import { draw, h } from "./shell/dom.js";
import { forgetDrafts } from "./shell/drafts.js";
import { header, signInForm } from "./shell/frame.js";
import { link } from "./shell/navigation.js";
import { clearNotices, complain, confirm, notices, withdrawQuestion } from "./shell/notices.js";
import { isSending } from "./shell/outbox.js";
import { forgetKey, hasKey, pause, request, ServiceError } from "./shell/service.js";
import { drawSteadily } from "./shell/steady.js";
import { note } from "./shell/widgets.js";
import { teamsView } from "./teams/view.js";

const VIEWS = new Map([
  ["queue", { title: "Queue", create: queueView }],
  ["jobs", { title: "Jobs", create: jobsView }],
  ["reports", { title: "Reports", create: reportsView }],
  ["teams", { title: "Teams", create: teamsView }],
]);
// A service that hangs is called down after this long.
const PATIENCE_MS = 8000;
const NO_BROKER = "The service cannot reach its broker. It takes no new work, and this page may be out of date.";

const main = document.querySelector("main");
// What shows in the place of a view: the sign-in form, or why there is nothing to show.
const standIn = document.createElement("div");
// The views that have been opened, by name. Each keeps its elements, and so what was typed in them.
const opened = new Map();
let state = { queue: null, outage: null, failure: null, signIn: null };
let current = null, drawnAt = null, turn = 0, isAsked = false;

function locate() {
  const { path, query } = address();
  return VIEWS.has(path[0]) ? { path, query } : { path: ["queue"], query: {} };
}

function open(name) {
  if (!opened.has(name)) opened.set(name, { view: VIEWS.get(name).create(), element: document.createElement("div") });
  if (current !== opened.get(name)) current?.view.leave?.();
  return (current = opened.get(name));
}

const isAt = (shown, path) => Boolean(shown?.place) && href(shown.place.path) === href(path);

async function load() {
  if (state.signIn) return;
  const mine = ++turn, { path, query } = locate(), shown = open(path[0]);
  try {
    const { body: queue } = await request("GET", "/v1/queue", { timeoutMs: PATIENCE_MS });
    if (mine !== turn) return;
    state.queue = queue;
    const place = { path, query, queue }, data = await shown.view.load(place);
    if (mine !== turn) return;
    Object.assign(shown, { data, place });
    Object.assign(state, { failure: null, outage: queue.broker_up ? null : NO_BROKER });
  } catch (error) {
    if (!(error instanceof ServiceError)) reportError(error);
    if (mine !== turn || error.isStale) return;
    if (error.status === 401) return askForKey(hasKey() ? error.message : null);
    // A failure that may pass does not take away a page that somebody is working in.
    const mayPass = error.isOutage || ((error.status >= 500 || error.status === 429) && isAt(shown, path));
    state.outage = mayPass ? `${error.message} This page may be out of date, and will catch up by itself.` : null;
    state.failure = mayPass ? null : error.message;
  }
  paint(isAsked);
  isAsked = false;
}

function askForKey(why) {
  turn++;
  forgetKey();
  forgetDrafts();
  withdrawQuestion();
  current?.view.leave?.();
  for (const { element } of opened.values()) draw(element, []);
  opened.clear();
  // A link that was followed before signing in still leads where it should.
  if (state.queue) history.replaceState(null, "", href(locate().path.slice(0, 1)));
  [current, state] = [null, { queue: null, outage: null, failure: null, signIn: { why } }];
  paint(true);
}

async function signOut() {
  const question = { title: "Forget the key?", text: "What is waiting for the service will not be sent.", action: "Forget key" };
  if (isSending() && !(await confirm(question))) return;
  askForKey(null);
  // After the calls that were cut short have had their say.
  setTimeout(clearNotices);
}

// Returns the element that `main` is to hold, and what to draw in it.
function content(path) {
  const [name] = path;
  if (state.signIn) return [standIn, signInForm(state.signIn.why, () => (state.signIn = null))];
  if (state.failure) return [standIn, note("bad", state.failure, " ", link([name], {}, `Back to ${VIEWS.get(name).title}`))];
  // While the next page of a view loads, the last one stays.
  const isLingering = current?.element.isConnected && !state.outage;
  if (!isAt(current, path) && !isLingering) return [standIn, h("p.empty", state.outage ? "Waiting for the service…" : "Loading…")];
  return [current.element, current.view.draw(current.data, current.place)];
}

// `mayReorder` says that a person asked for this, so that lists need not hold their rows.
function paint(mayReorder) {
  const { path } = locate(), [name] = path, [element, nodes] = content(path);
  const at = element === standIn ? null : href(current.place.path), isNewPage = at !== null && at !== drawnAt;
  document.title = `${VIEWS.get(name).title} · Fairlane`;
  drawSteadily(() => {
    // First, since the view cannot take the focus until a question has closed.
    draw(document.getElementById("notices"), notices(state.outage));
    if (element !== standIn) draw(standIn, []);
    if (element.parentNode !== main) main.replaceChildren(element);
    draw(document.getElementById("top"), header({ views: VIEWS, name, queue: state.queue, signOut }));
    draw(element, h("div.stack", nodes), { holdsLists: !mayReorder && !isNewPage });
  }, isNewPage);
  // The keyboard starts at the top of a new page, unless that has put the focus somewhere itself.
  if (isNewPage && drawnAt && !document.activeElement.closest("form, nav")) main.focus({ preventScroll: true });
  drawnAt = at ?? drawnAt;
}

function reload() {
  isAsked = true;
  return load();
}

updates.addEventListener("redraw", ({ detail }) => paint(detail.isAsked));
updates.addEventListener("refresh", ({ detail }) => detail.waitFor(reload()));
updates.addEventListener("failure", ({ detail }) => complain(detail.error));
addEventListener("hashchange", () => {
  withdrawQuestion();
  state.failure = null;
  reload();
  redraw();
});
document.addEventListener("visibilitychange", () => document.hidden || load());

paint(true);
while (true) {
  if (!document.hidden) await load().catch(reportError);
  await pause();
}
