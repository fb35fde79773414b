// Reports from tables, batches of requests, and the files of both.

import { h } from "../shell/dom.js";
import { tabs } from "../shell/navigation.js";
import { batchPage, newBatch } from "./batch.js";
import { Composer } from "./composer.js";
import { fileList, loadFiles } from "./files.js";
import { batchList, loadBatches, loadReports, reportList } from "./lists.js";
import { newReport } from "./new_report.js";
import { OpenBatch } from "./open_batch.js";
import { reportPage } from "./report.js";
import { Uploader } from "./uploader.js";

const TABS = [[["reports"], "Reports"], [["reports", "new"], "New report"], [["reports", "batches"], "Batches"], [["reports", "files"], "Files"]];

export function reportsView() {
  const composer = new Composer(), batchUploader = new Uploader("batch");
  let open = null;

  function leave() {
    open?.close();
    open = null;
  }

  const pages = new Map([
    [undefined, { load: loadReports, draw: reportList }],
    ["new", { load: () => composer.load(), draw: (models) => newReport(composer, models) }],
    ["batches", { load: loadBatches, draw: (list, place) => [newBatch(batchUploader), batchList(list, place)] }],
    ["files", { load: loadFiles, draw: (list, place) => fileList(list, place, composer) }],
  ]);
  const onePage = {
    load: (place) => open.load(place),
    draw: (shown, place) => (shown.report ? reportPage(shown, place, composer) : batchPage(shown, place)),
  };
  // One report or batch is at #/reports/ID, or at #/reports/batches/ID.
  const idAt = ({ path }) => path[2] ?? (pages.has(path[1]) ? undefined : path[1]);
  const pageAt = (place) => (idAt(place) ? onePage : pages.get(place.path[1]));

  function load(place) {
    const id = idAt(place);
    if (open?.id !== id) leave();
    if (id) open ??= new OpenBatch(id);
    return pageAt(place).load(place);
  }

  return { load, leave, draw: (data, place) => h("div.stack.reports", tabs(place, TABS), pageAt(place).draw(data, place)) };
}
