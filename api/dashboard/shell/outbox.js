// Requests that make something, and so must arrive once even if the service is down for a while.

import { go } from "./address.js";
import { dismiss, inform, notify, warn } from "./notices.js";
import { pause, request, sessionSignal } from "./service.js";

// A request that takes longer than this gets its notice, though nothing has failed yet.
const SLOW_MS = 2000;
let underWay = 0;

export const isSending = () => underWay > 0;

// Posts until the service answers. `what` names the request in notices, as a sentence's subject.
// Once it has had to wait, it is never dropped without a warning. `isSlow` is for a route whose
// answer may take minutes, so that only a failure means an outage.
export async function postOnce(path, body, what, { isSlow = false } = {}) {
  const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const stop = new AbortController(), signal = AbortSignal.any([stop.signal, sessionSignal()]);
  const stopped = new Promise((wake) => signal.addEventListener("abort", wake));
  let notice = null, mayHaveArrived = false;
  const showWaiting = () => {
    notice ??= notify("waiting", `${what} will be sent when the service is back. Keep this tab open.`, {
      label: "Stop trying", onclick: () => stop.abort(),
    });
  };
  const timer = isSlow ? null : setTimeout(showWaiting, SLOW_MS);
  underWay++;
  try {
    while (true) {
      try {
        return (await request("POST", path, { body, headers, signal, ...(isSlow && { timeoutMs: 0 }) })).body;
      } catch (error) {
        mayHaveArrived ||= error.isUncertain;
        if (error.isOutage && !error.isStale) showWaiting();
        else if (notice) throw givenUp(error, what, mayHaveArrived);
        else throw error;
        await Promise.race([pause(), stopped]);
      }
    }
  } finally {
    underWay--;
    clearTimeout(timer);
    dismiss(notice);
  }
}

// Opens what the request makes, at `pathOf(reply)`, unless its user has gone elsewhere meanwhile.
export async function postAndOpen(path, body, what, pathOf, options) {
  const from = location.hash, made = await postOnce(path, body, what, options);
  if (location.hash === from) go(pathOf(made));
  else inform(`${what} has been sent.`);
}

function givenUp(error, what, mayHaveArrived) {
  const wasRefused = error.status && error.status !== 401 && !error.isUncertain;
  const outcome = wasRefused ? "was refused" : mayHaveArrived ? "may not have been sent" : "was not sent";
  warn(`${what} ${outcome}. ${error.isStale ? "" : error.message}`.trim());
  // The warning has said it all.
  return Object.assign(error, { isStale: true });
}

addEventListener("beforeunload", (event) => isSending() && event.preventDefault());
