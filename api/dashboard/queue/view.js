// Each model's lanes, charts and workers. An admin can pause a lane and drain a worker.

import { h } from "../shell/dom.js";
import { count, duration, percent, plural } from "../shell/format.js";
import { confirm } from "../shell/notices.js";
import { getCached, post } from "../shell/service.js";
import { badge, button, card, facts, meter, table } from "../shell/widgets.js";
import { Charts } from "./charts.js";

export function queueView() {
  const charts = new Charts();

  function draw([models, history], { queue }) {
    return queue.models.map((report) => {
      const task = models.data.find((each) => each.id === report.model)?.task ?? "generate";
      const points = history.models.find((each) => each.model === report.model)?.points ?? [];
      return model(report, task, queue, charts.draw({ model: report.model, task, points, now: history.now }));
    });
  }

  return { load: () => Promise.all([getCached("/v1/models"), getCached("/v1/queue/history")]), draw };
}

function model(report, task, queue, charts) {
  const summary = [
    `${plural(report.workers.length, "worker")} up, ${count(report.workers_needed)} needed`,
    report.scheduled > 0 && `${plural(report.scheduled, "scheduled job")} yet to start`,
    `policy ${queue.policy}`,
  ];
  return h("section.stack.model", { key: report.model, "aria-label": report.model },
    h("div.row", h("h2.grow", report.model), h("span.quiet", summary.filter(Boolean).join(" · "))),
    h("div.thirds", Object.entries(report.lanes).map(([name, each]) => lane(name, each, task, queue.admin))),
    charts,
    h("h3.quiet", "Workers"),
    workers(report.workers, queue.admin));
}

// Both buttons are always there, so that a second click on one cannot undo the first.
function stopAndResume({ label, path, about, isStopped, text }) {
  const stop = async () => (await confirm({ title: `${label} ${about}?`, text, action: label })) && post(`${path}/${label.toLowerCase()}`);
  return [
    button(label, stop, { about, disabled: isStopped }),
    button("Resume", () => post(`${path}/resume`), { about, disabled: !isStopped }),
  ];
}

function lane(name, report, task, isAdmin) {
  const share = `${percent(report.achieved_share ?? 0)} of the work, entitled to ${percent(report.configured_share)}`;
  return h("section.card.stack.lane", { key: name, class: name, "aria-label": `${name} lane` },
    h("div.row.heading",
      h("h3.grow", name, " ", report.paused && badge("paused", "bad")),
      isAdmin && stopAndResume({
        label: "Pause", path: `/admin/lanes/${name}`, about: `the ${name} lane`, isStopped: report.paused,
        text: "None of its jobs will start, for any model, until it is resumed. Those that are running go on.",
      })),
    facts([
      ["Waiting", count(report.depth)],
      ["Running", count(report.running)],
      ["Oldest wait", duration(report.depth ? report.oldest_wait_s : null)],
      [task === "generate" ? "First token" : "First result", duration(report.first_token_p50_s)],
    ]),
    meter(report.achieved_share, { mark: report.configured_share, label: share }),
    h("div.row.quiet.footing", h("span.grow", share), report.first_token_p95_s !== null && `p95 ${duration(report.first_token_p95_s)}`));
}

function workers(rows, isAdmin) {
  const state = ({ draining, running }) => (draining ? badge(running ? "draining" : "drained", "warn") : badge("up", "good"));
  const controls = ({ id, draining }) => stopAndResume({
    label: "Drain", path: `/admin/workers/${encodeURIComponent(id)}`, about: id, isStopped: draining,
    text: "It will finish its jobs, and take no more until it is resumed.",
  });
  return card(null, null, table({
    label: "Workers", rows, key: (worker) => worker.id, empty: "No worker is up, so jobs wait.",
    columns: [
      { title: "Worker", class: "mono wide", cell: (worker) => worker.id },
      { title: "State", width: "12%", cell: state },
      { title: "Jobs", width: "9%", cell: (worker) => count(worker.running) },
      { title: "Slots", width: "9%", cell: (worker) => count(worker.slots) },
      { title: "KV cache", width: "12%", cell: (worker) => (worker.upstream ? "upstream" : percent(worker.kv_cache_usage ?? 0)) },
      isAdmin && { title: "", width: "11.5rem", class: "actions", cell: controls },
    ],
  }));
}
