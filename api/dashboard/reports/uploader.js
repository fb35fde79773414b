// An upload that shows its progress, and can be stopped.

import { redraw } from "../shell/actions.js";
import { h } from "../shell/dom.js";
import { bytes, percent } from "../shell/format.js";
import { upload } from "../shell/service.js";
import { button, meter } from "../shell/widgets.js";

// The service's limit. A browser would send the whole of a larger file before it heard the refusal.
const MAX_BYTES = 200 * 1024 ** 2;

export class Uploader {
  #sending = null;

  constructor(purpose) {
    this.purpose = purpose;
  }

  // Returns the stored file. A second upload stops the first, which then fails with `isStale`.
  async send(file) {
    if (file.size > MAX_BYTES) throw new Error(`${file.name} has ${bytes(file.size)}, and the limit is ${bytes(MAX_BYTES)}. Split it.`);
    this.#sending?.stop.abort();
    const sending = (this.#sending = { file, part: 0, stop: new AbortController() });
    const onProgress = (part) => {
      sending.part = part;
      redraw();
    };
    try {
      onProgress(0);
      return await upload("/v1/files", { purpose: this.purpose, file }, { onProgress, signal: sending.stop.signal });
    } finally {
      if (this.#sending === sending) this.#sending = null;
      redraw();
    }
  }

  draw() {
    if (!this.#sending) return null;
    const { file, part, stop } = this.#sending;
    return h("div.row",
      h("div.progress.grow", meter(part, { label: "Uploaded" }), h("div.quiet", `Uploading ${file.name}: ${percent(part)} of ${bytes(file.size)}`)),
      button("Stop", () => stop.abort(), { about: "the upload" }));
  }
}
