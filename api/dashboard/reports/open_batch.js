// Loads what the page of one report or batch shows.

import { get, getCached, lines, orProblem } from "../shell/service.js";
import { Fetched, slowly } from "./fetched.js";
import { hasEnded, tally } from "./progress.js";

const ERRORS_SHOWN = 10;
const NOT_RUN = ["batch_cancelled", "batch_expired"];

export class OpenBatch {
  // A report's first rows, or a batch's first errors.
  #rows = new Fetched();
  // How often its user has asked for those again.
  #updates = 0;

  constructor(id) {
    this.id = id;
    this.path = `/batches/${encodeURIComponent(id)}`;
  }

  close() {
    this.#rows.stop();
  }

  async load({ queue }) {
    const batch = await get(`/v1${this.path}`).catch((error) => {
      if (error.status !== 404 || !queue.admin) throw error;
      return get(`/admin${this.path}`);
    });
    // Only an admin's view of a batch names its tenant, and it comes without files.
    if (batch.tenant) return { batch };
    return batch.is_report ? this.#loadReport(batch) : this.#loadBatch(batch);
  }

  // The batch alone shows the progress, and can be cancelled, while the report's files cannot be read.
  async #loadReport(batch) {
    const path = `/v1/reports/${batch.id}`, found = await orProblem(get(path)), report = { ...batch, ...found };
    if (!found.problem && (hasEnded(report) || report.request_counts.completed))
      this.#rows.ensure(`${hasEnded(batch)} ${this.#updates}`, (signal) => slowly("GET", `${path}/rows`, { signal }));
    return { report, rows: this.#rows, update: async () => this.#updates++ };
  }

  async #loadBatch(batch) {
    const isDeleted = (id) => id && getCached(`/v1/files/${id}`).then(() => false, (error) => error.code === "file_not_found");
    const [input, output, errors] = await Promise.all([batch.error_file_id && batch.input_file_id, batch.output_file_id, batch.error_file_id].map(isDeleted));
    const wanted = errors ? 0 : Math.min(ERRORS_SHOWN, tally(batch).failed);
    if (wanted) this.#rows.ensure(`${wanted} ${hasEnded(batch)}`, (signal) => firstErrors(batch, wanted, signal));
    else this.#rows.clear();
    return { batch, deleted: { input, output, errors }, failedRows: this.#rows };
  }
}

async function firstErrors(batch, wanted, signal) {
  const found = [];
  for await (const line of lines(`/v1/batches/${batch.id}/errors`, signal)) {
    const { custom_id, error, response } = JSON.parse(line), { code, message } = error ?? response.body.error;
    if (!NOT_RUN.includes(code) && found.push([custom_id, message]) === wanted) break;
  }
  return found;
}
