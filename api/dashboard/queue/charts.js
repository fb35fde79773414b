// A model's charts of the last hour, with each lane's value at the point chosen by pointer or keys.

import { h } from "../shell/dom.js";
import { clock, count, duration, LANES } from "../shell/format.js";
import { FRAME, plot } from "./plot.js";

const SPANS_S = [300, 900, 3600];
const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };

// A lane that starts nothing has no first tokens, so its oldest wait is all that shows its trouble.
const longWait = ({ oldest_wait_s: wait, first_token_p50_s: median }) => (wait !== null && wait > (median ?? -1) ? wait : null);

function waitText(lane) {
  const median = lane.first_token_p50_s, wait = longWait(lane);
  return [median !== null && duration(median), wait !== null && `oldest ${duration(wait)}`].filter(Boolean).join(", ") || "–";
}

const counted = (title, name) => ({ title, solid: (lane) => lane[name], text: (lane) => count(lane[name]) });

const measures = (task) => [
  counted("Jobs waiting", "depth"),
  {
    title: task === "generate" ? "Median first token" : "Median first result", aside: "dashed: oldest wait", isTime: true,
    solid: (lane) => lane.first_token_p50_s, dashed: longWait, text: waitText,
  },
  task === "generate" ? counted("Output tokens a second", "tokens_per_s") : counted("Input tokens a second", "input_tokens_per_s"),
];

export class Charts {
  // The time chosen in each model's charts. Without one, they give the latest point.
  #chosen = new Map();

  draw({ model, task, points, now }) {
    const span = SPANS_S.find((each) => now - (points[0]?.at ?? now) < each) ?? SPANS_S.at(-1);
    const period = { start: now - span, end: now }, shown = points.filter(({ at }) => at >= period.start);
    const index = nearest(shown, this.#chosen.get(model) ?? now);
    const choose = (at) => void (at === null ? this.#chosen.delete(model) : this.#chosen.set(model, at));
    const isChosen = this.#chosen.has(model);
    return [
      h("h3.quiet", `The last ${duration(span)}`),
      h("div.thirds", measures(task).map((measure) => chart({ measure, points: shown, period, index, isChosen, choose }))),
    ];
  }
}

function nearest(points, time) {
  const distances = points.map(({ at }) => Math.abs(at - time));
  return distances.indexOf(Math.min(...distances));
}

function chart({ measure, points, period, index, isChosen, choose }) {
  const point = points[index], values = LANES.map((lane) => [lane, point ? measure.text(point.lanes[lane]) : "–"]);
  const span = period.end - period.start;

  function onpointermove({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    choose(period.start + (span * (clientX - left)) / width);
  }

  function onkeydown(event) {
    if (!point || !(event.key in STEPS)) return;
    event.preventDefault();
    choose(event.key === "End" ? null : points[Math.max(0, Math.min(points.length - 1, index + STEPS[event.key]))].at);
  }

  // It lies over the plot's frame. A finger's choice stays when the finger is lifted.
  const picker = h("div.picker", {
    role: "slider", tabindex: 0, "aria-label": measure.title, "aria-valuemin": 0, "aria-valuemax": points.length - 1, "aria-valuenow": index,
    "aria-valuetext": `${clock(point?.at)}: ${values.map((pair) => pair.join(" ")).join(", ")}`,
    style: { inset: ["top", "right", "bottom", "left"].map((side) => `${FRAME[side]}px`).join(" ") },
    onpointermove, onpointerdown: onpointermove, onkeydown,
    onpointerleave: ({ pointerType }) => (pointerType === "mouse" ? choose(null) : undefined), onblur: () => choose(null),
  }, isChosen && point && h("div.cursor", { style: { left: `${(100 * (point.at - period.start)) / span}%` } }));

  return h("figure.card.chart", { key: measure.title },
    h("figcaption.row", h("h3.grow", measure.title), h("span.quiet", measure.aside)),
    h("div.canvas", plot(measure, points, period), picker),
    h("dl.readout",
      h("div", h("dt", isChosen ? "At" : "Latest"), h("dd", clock(point?.at))),
      values.map(([lane, text]) => h("div", { class: lane }, h("dt", lane), h("dd", text)))));
}
