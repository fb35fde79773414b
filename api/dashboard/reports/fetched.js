// The reply to a call that may take long, such as one that reads a table. The page does not wait for it.

import { redraw } from "../shell/actions.js";
import { isBug } from "../shell/notices.js";
import { request } from "../shell/service.js";

export const slowly = async (method, path, options) => (await request(method, path, { ...options, timeoutMs: 0 })).body;

export class Fetched {
  // `about` is whatever its owner needs, to tell if the reply is still of use.
  about = null;
  value = null;
  error = null;
  #stop = null;

  get isBusy() {
    return this.#stop !== null;
  }

  // Calls `fetch` with a signal, and stops any earlier call. The last value stays until there is a new one.
  async start(about, fetch) {
    this.stop();
    const stop = (this.#stop = new AbortController());
    this.about = about;
    const outcome = await fetch(stop.signal).then((value) => ({ value, error: null }), (error) => ({ value: null, error }));
    if (outcome.error && isBug(outcome.error)) reportError(outcome.error);
    if (stop.signal.aborted) return;
    Object.assign(this, outcome);
    this.#stop = null;
    redraw();
  }

  // Starts unless the reply for `about` is here or on its way. A failure that may pass is tried again.
  ensure(about, fetch) {
    const mayPass = this.error && (this.error.isOutage || [429, 503].includes(this.error.status));
    if (about !== this.about || (mayPass && !this.isBusy)) this.start(about, fetch);
  }

  stop() {
    this.#stop?.abort();
    this.#stop = null;
  }

  clear() {
    this.stop();
    this.about = this.value = this.error = null;
  }
}
