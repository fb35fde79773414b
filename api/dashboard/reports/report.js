// The page of one report.

import { go } from "../shell/address.js";
import { h } from "../shell/dom.js";
import { date, shortId } from "../shell/format.js";
import { link } from "../shell/navigation.js";
import { confirm, inform } from "../shell/notices.js";
import { download, remove } from "../shell/service.js";
import { button, card, facts, form, note, select, submit } from "../shell/widgets.js";
import { describeField } from "./fields.js";
import { answeredRows, summaryNotes } from "./grid.js";
import { cancelButton, commonFacts, hasEnded, isPartial, nameOf, progress, start, state, titleOf } from "./progress.js";

const FORMATS = [["xlsx", "Excel"], ["csv", "CSV"], ["tsv", "TSV"], ["parquet", "Parquet"], ["jsonl", "JSON Lines"]];

function downloads(report) {
  const [, stem, suffix] = nameOf(report).match(/^(.*?)(?:\.(\w+))?$/s), isGone = !report.settings;
  const save = ({ format }) =>
    download(`/v1/reports/${report.id}/content`, `${stem}-answers${isPartial(report) ? "-partial" : ""}.${format}`, { format });
  return form({ key: report.id, onsubmit: save, about: titleOf(report) },
    h("div.row.buttons",
      select({ name: "format", "aria-label": "Format", value: suffix?.toLowerCase() }, FORMATS),
      submit("Download", { disabled: isGone || isPartial(report) }),
      h("button", { type: "submit", disabled: isGone || !isPartial(report) }, "Download partial")));
}

function actions(report, composer) {
  const about = titleOf(report), path = `/v1/reports/${report.id}`, { summary } = report;
  async function forget() {
    const text = "Its prompt, its answers and its copy of the table go for good.";
    if (!(await confirm({ title: `Delete ${about}?`, text, action: "Delete report" }))) return;
    await remove(path);
    inform(`The report on ${nameOf(report)} is deleted.`);
    go(["reports"]);
  }
  return h("div.row.buttons",
    cancelButton(report),
    button("Retry unanswered", () => start(`${path}/retry`, {}, `The retry of ${nameOf(report)}`), {
      about, disabled: !(summary?.failed || summary?.not_run),
    }),
    button("Edit and run again", () => composer.copy(report), { about, disabled: !report.settings }),
    button("Delete", forget, { about, class: "danger", disabled: !hasEnded(report) }));
}

function advice(report) {
  const { summary } = report;
  if (report.problem) return note("bad", report.problem);
  if (report.errors) return note("bad", report.errors.data[0].message);
  if (!hasEnded(report)) return note(null, "It goes on when you close this tab. In a partial table, the column “error” marks the rows that have not run yet.");
  if (summary?.not_run) return note("warn", "It stopped early, so its table is partial. The column “error” marks the rows that did not run.");
  return summary?.failed > 0 && !summary.worth_retrying
    && note(null, "The rows that failed would fail again as they are. Choose “Edit and run again” to change the prompt or its settings.");
}

function question({ prompt, system, fields, schema }) {
  const block = (title, text) => text && [h("h3", title), h("pre", { tabindex: 0 }, text)];
  return card("Prompt", null,
    h("pre", { tabindex: 0 }, prompt),
    block("Instructions for every row", system),
    block("Fields", fields?.map(describeField).join("\n")),
    block("JSON schema", schema && JSON.stringify(schema, null, 2)));
}

export function reportPage({ report, rows, update }, { queue }, composer) {
  return [
    card([nameOf(report), " ", state(report, queue.now)], null,
      progress(report, queue.now),
      h("div.row.spread", downloads(report), actions(report, composer)),
      facts([
        ...commonFacts(report), ["Kept until", date(report.kept_until)],
        report.retry_of && ["Retry of", link(["reports", report.retry_of], {}, shortId(report.retry_of))],
      ]),
      report.summary && summaryNotes(report.summary),
      advice(report)),
    report.settings && [
      card("First rows", button("Update", update, { about: "the first rows", disabled: rows.isBusy || hasEnded(report) }),
        rows.error && note("warn", rows.error.message),
        rows.value && answeredRows("First rows", rows.value),
        !rows.value && !rows.error && h("p.empty", rows.isBusy ? "Reading the answers…" : "No row has an answer yet.")),
      question(report.settings),
    ],
  ];
}
