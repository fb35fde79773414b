// Loads the job that is on screen, and follows its output.

import { redraw } from "../shell/actions.js";
import { cursor } from "../shell/navigation.js";
import { events, get, getCached, orProblem, pause, ServiceError } from "../shell/service.js";

const INPUTS_PER_PAGE = 10;
// However fast output arrives, it is drawn only this often.
const DRAW_EVERY_MS = 100;

export class OpenJob {
  // An admin sees another tenant's job without its inputs and output.
  isOwn = true;
  // By index, each with its `text`, `reasoning` and `calls`.
  choices = [];
  // The reply of a job that has completed, and why the output cannot be read, if it cannot.
  result = null;
  problem = null;
  // Whether it had yet to end when it was opened.
  wasLive = null;

  #closed = new AbortController();
  #hasEnded = false;
  #isFollowed = false;
  #inputs = null;
  #drawTimer = null;

  constructor(id) {
    this.id = id;
  }

  get path() {
    return `${this.isOwn ? "/v1" : "/admin"}/jobs/${encodeURIComponent(this.id)}`;
  }

  close() {
    this.#closed.abort();
  }

  async load(place) {
    const timeline = await this.#loadTimeline(place.queue.admin);
    this.#hasEnded = timeline.job.finished_at !== null;
    this.wasLive ??= !this.#hasEnded;
    if (!this.isOwn) return { open: this, timeline };
    // Vectors are not shown, and may be many megabytes.
    if (!this.#isFollowed && timeline.job.url !== "/v1/embeddings") this.#follow();
    return { open: this, timeline, inputs: await this.#loadInputs(cursor(place)) };
  }

  async #loadTimeline(isAdmin) {
    const { isOwn } = this;
    try {
      return await (this.#hasEnded ? getCached : get)(`${this.path}/timeline`);
    } catch (error) {
      if (error.status !== 404 || !isAdmin || !isOwn) throw error;
      this.isOwn = false;
      return this.#loadTimeline(isAdmin);
    }
  }

  // The rest of the job shows even if the broker or the file store cannot give its inputs.
  async #loadInputs(after) {
    if (this.#inputs?.page.data && this.#inputs.after === after) return this.#inputs.page;
    const page = await orProblem(get(`${this.path}/inputs`, { after, limit: INPUTS_PER_PAGE }));
    this.#inputs = { after, page };
    return page;
  }

  // After a lost connection, it goes on from the last event that it had.
  async #follow() {
    this.#isFollowed = true;
    const { signal } = this.#closed;
    for (let lastId; !signal.aborted; await pause()) {
      try {
        for await (const arrived of events(`${this.path}/events`, { lastId, signal })) {
          for (const event of arrived) this.#take(event);
          lastId = arrived.findLast((event) => event.id)?.id ?? lastId;
          this.#drawSoon();
          if (lastId === "done") return;
        }
      } catch (error) {
        if (!(error instanceof ServiceError)) throw error;
        if (error.isStale || (error.status >= 400 && error.status < 500 && error.status !== 429)) return this.#fail(error.message);
        if (error.status) this.#fail(error.message);
      }
    }
  }

  #fail(message) {
    this.problem = message;
    this.#drawSoon();
  }

  #take({ name, data }) {
    this.problem = name ? null : data.error?.message;
    if (name === "done") this.result = data.result;
    if (name !== "delta") return;
    const choice = (this.choices[data.index] ??= { text: "", reasoning: "", calls: [] });
    choice.text += data.text;
    choice.reasoning += data.reasoning ?? "";
    for (const { index, function: called, custom } of data.tool_calls ?? []) {
      const call = (choice.calls[index] ??= { name: "", arguments: "" });
      call.name += (called ?? custom).name ?? "";
      call.arguments += (called ? called.arguments : custom.input) ?? "";
    }
  }

  #drawSoon() {
    this.#drawTimer ??= setTimeout(() => {
      this.#drawTimer = null;
      if (!this.#closed.signal.aborted) redraw();
    }, DRAW_EVERY_MS);
  }
}
