// The box for trying a prompt.

import { act } from "../shell/actions.js";
import { h } from "../shell/dom.js";
import { LANES } from "../shell/format.js";
import { postAndOpen } from "../shell/outbox.js";
import { card, checkbox, field, form, input, select, submit } from "../shell/widgets.js";

const EXCERPT_LENGTH = 40;

export const startJob = (path, body, what) => postAndOpen(path, body, what, (job) => ["jobs", job.id]);

function send({ prompt, model, lane, tokens, chat }) {
  const [url, asked] = chat
    ? ["/v1/chat/completions", { messages: [{ role: "user", content: prompt }], include_reasoning: true }]
    : ["/v1/completions", { prompt }];
  const letters = [...prompt.slice(0, 4 * EXCERPT_LENGTH)];
  const excerpt = letters.slice(0, EXCERPT_LENGTH).join("") + (letters.length > EXCERPT_LENGTH ? "…" : "");
  const job = { url, lane, body: { ...asked, model, max_tokens: Number(tokens) } };
  // The form does not wait for it, so that more can be sent during an outage.
  act(() => startJob("/v1/jobs", job, `The prompt “${excerpt}”`));
}

function sendOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) event.target.form.requestSubmit();
}

export function promptBox(models) {
  return h("aside", card("Try a prompt", null, form({ onsubmit: send },
    h("textarea", { name: "prompt", rows: 4, required: true, "aria-label": "Prompt", onkeydown: sendOnControlEnter }),
    models.length > 1 ? field("Model", select({ name: "model" }, models)) : input({ type: "hidden", name: "model", value: models[0] }),
    h("div.fields",
      field("Lane to use", select({ name: "lane" }, LANES)),
      field("Max tokens", input({ name: "tokens", type: "number", min: 1, value: 256, required: true }))),
    h("div.row", h("div.grow", checkbox("As chat", { name: "chat", checked: true })), submit("Send")))));
}
