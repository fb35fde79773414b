// Draws a chart's axes and lines with Bokeh, which is loaded when the first chart is shown.

import { redraw } from "../shell/actions.js";
import { h } from "../shell/dom.js";
import { duration, LANES } from "../shell/format.js";
import { urlOf } from "../shell/service.js";

// In pixels: the margins around the frame in which the lines are.
export const FRAME = { top: 8, right: 14, bottom: 26, left: 52 };
const TIME_TICKS_S = [0.01, 0.1, 1, 10, 120, 1200, 10800, 172800];
const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.addEventListener("change", () => redraw());

// The page's security policy lets a script be added only through this, in browsers that enforce it.
const bokehFiles = { createScriptURL: (name) => urlOf(`/dashboard/bokeh/${name}`) };
const scripts = globalThis.trustedTypes?.createPolicy("bokeh", bokehFiles) ?? bokehFiles;
const loading = new Map();

// Resolves to whether it was loaded. After a failure, a later drawing tries again.
function loadScript(name) {
  if (!loading.has(name))
    loading.set(name, new Promise((resolve) => {
      const script = Object.assign(document.createElement("script"), { src: scripts.createScriptURL(name) });
      script.onload = () => resolve(true);
      script.onerror = () => {
        script.remove();
        loading.delete(name);
        resolve(false);
      };
      document.head.append(script);
    }));
  return loading.get(name);
}

const plots = new WeakMap();

export function plot(measure, points, period) {
  async function ondraw(element) {
    // With many models, most charts are never scrolled to.
    if (element.getBoundingClientRect().top > 2 * innerHeight) return;
    const isLoaded = (await loadScript("bokeh.min.js")) && (await loadScript("bokeh-api.min.js"));
    if (!isLoaded || !element.isConnected) return;
    if (!plots.has(element)) plots.set(element, new Plot(element, measure));
    plots.get(element).update(points, period);
  }
  // A canvas does not follow the style sheet, so a change of colours makes a new one.
  return h("div.plot", { key: darkness.matches, "aria-hidden": true, ondraw, onremove: (element) => plots.get(element)?.remove() });
}

class Plot {
  #drawnTo = null;

  constructor(element, measure) {
    const { Bokeh } = globalThis, colour = (name) => resolvedColour(element, name);
    const figure = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both", tools: [], toolbar_location: null,
      x_axis_type: "datetime", y_axis_type: measure.isTime ? "log" : "linear", x_range: [1, 2], y_range: [1, 2],
      background_fill_color: null, border_fill_color: null, outline_line_color: null,
      min_border_top: FRAME.top, min_border_right: FRAME.right, min_border_bottom: FRAME.bottom, min_border_left: FRAME.left,
    });
    const [[times], [values]] = [figure.xaxes, figure.yaxes];
    for (const axis of [times, values])
      axis.setv({
        axis_line_color: null, minor_tick_line_color: null, major_tick_line_color: null, major_tick_out: 2,
        major_label_text_color: colour("quiet"), major_label_text_font: "system-ui", major_label_text_font_size: "11px",
      });
    times.formatter = new Bokeh.DatetimeTickFormatter({ seconds: "%H:%M:%S", minsec: "%H:%M:%S", minutes: "%H:%M", hourmin: "%H:%M", hours: "%H:%M", days: "%H:%M" });
    times.ticker.desired_num_ticks = 4;
    // A log scale, since a batch's wait would otherwise flatten chat's line.
    values.setv(measure.isTime
      ? { ticker: new Bokeh.FixedTicker({ ticks: TIME_TICKS_S }), major_label_overrides: new Map(TIME_TICKS_S.map((each) => [each, duration(each)])) }
      : { ticker: new Bokeh.BasicTicker({ desired_num_ticks: 4, min_interval: 1 }), formatter: new Bokeh.NumeralTickFormatter({ format: "0.[0]a" }) });
    figure.xgrids[0].visible = false;
    figure.ygrids[0].setv({ ticker: values.ticker, grid_line_color: colour("line") });

    this.series = LANES.toReversed().flatMap((lane) => ["dashed", "solid"].filter((dash) => measure[dash]).map((dash) => ({ lane, dash })));
    this.source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(["x", ...this.series.flatMap(columnsOf)].map((name) => [name, []])) });
    for (const each of this.series) {
      const [line, dots] = columnsOf(each), common = { x: { field: "x" }, source: this.source, color: colour(each.lane) };
      figure.line({ ...common, y: { field: line }, line_width: 2, line_join: "round", line_dash: each.dash === "dashed" ? [4, 4] : [] });
      figure.scatter({ ...common, y: { field: dots }, size: 4 });
    }
    Object.assign(this, { figure, measure, view: Bokeh.Plotting.show(figure, element) });
  }

  update(points, { start, end }) {
    if (this.#drawnTo === end) return;
    this.#drawnTo = end;
    // Bokeh writes times in UTC.
    const local = (seconds) => 1000 * seconds - 60000 * new Date(1000 * end).getTimezoneOffset();
    const { isTime } = this.measure, least = isTime ? TIME_TICKS_S[0] : 0, data = { x: points.map(({ at }) => local(at)) };
    let most = 1;
    for (const each of this.series) {
      const given = points.map(({ lanes }) => this.measure[each.dash](lanes[each.lane])), [line, dots] = columnsOf(each);
      data[line] = given.map((value) => (value === null ? NaN : Math.max(least, value)));
      // A point with no neighbour makes no line.
      data[dots] = data[line].map((value, index, all) => (isNaN(all[index - 1]) && isNaN(all[index + 1]) ? value : NaN));
      most = Math.max(most, ...given);
    }
    this.source.data = data;
    this.figure.x_range.setv({ start: local(start), end: local(end) });
    this.figure.y_range.setv(isTime ? { start: 0.8 * least, end: 2 * most } : { start: -0.03 * most, end: 1.1 * most });
  }

  async remove() {
    (await this.view).remove();
  }
}

const columnsOf = ({ lane, dash }) => [`${lane} ${dash}`, `${lane} ${dash} dots`];

// A variable's own value is the pair of its light and dark colours.
function resolvedColour(element, name) {
  element.style.color = `var(--${name})`;
  return getComputedStyle(element).color;
}
