// Calls to the API, with the key of whoever has signed in.

import { queryString } from "./address.js";

const STORED_KEY = "fairlane-key";
const AGAIN_MS = 1500, CACHE_MS = 10000, TIMEOUT_MS = 20000;
// The service gives these before it has done anything.
const NOT_BEGUN = ["not_ready", "shutting_down"];
const NO_ANSWER = { status: 0, message: "The service is not answering." };

let session = new AbortController();
const cache = new Map();

export class ServiceError extends Error {
  // It has the reply's `status`, and every field of the reply's `error`.
  constructor(problem, { method, isStale }) {
    super(problem.message);
    const { status, code } = Object.assign(this, problem);
    // The call was called off, or its key was forgotten, so nobody is to be told of it.
    this.isStale = isStale;
    // The same call may succeed later. A proxy's answer has no code.
    this.isOutage = code ? [...NOT_BEGUN, "broker_unavailable"].includes(code) : [0, 502, 503, 504].includes(status);
    // It may have taken effect all the same.
    this.isUncertain = method !== "GET" && (this.isOutage ? !NOT_BEGUN.includes(code) : status === 500);
  }
}

// It is taken from this file's own address, so that a proxy may add a prefix.
export const urlOf = (path, query) => new URL(`../..${path}${queryString(query)}`, import.meta.url).href;

export const pause = (ms = AGAIN_MS) => new Promise((wake) => setTimeout(wake, ms));
export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
// Aborts when the present key is forgotten.
export const sessionSignal = () => session.signal;

// A key is stored only once the service has accepted it.
export async function signIn(key) {
  await request("GET", "/v1/queue", { headers: bearer(key) });
  sessionStorage.setItem(STORED_KEY, key);
}

// Calls that are under way fail with `isStale`, so none can show the next user anything.
export function forgetKey() {
  sessionStorage.removeItem(STORED_KEY);
  session.abort();
  session = new AbortController();
  cache.clear();
}

const bearer = (key = sessionStorage.getItem(STORED_KEY)) => (key ? { Authorization: `Bearer ${key}` } : {});

// `transport` is `fetch` or its like. `read` takes a good reply. A `timeoutMs` of 0 sets no limit.
async function call(method, path, read, { query, body, headers, signal, timeoutMs = TIMEOUT_MS, transport = fetch }) {
  const calledOff = AbortSignal.any([session.signal, signal].filter(Boolean));
  const isJson = body !== undefined && !(body instanceof FormData);
  let problem = NO_ANSWER;
  try {
    const reply = await transport(urlOf(path, query), {
      method,
      body: isJson ? JSON.stringify(body) : body,
      headers: { ...bearer(), ...(isJson && { "Content-Type": "application/json" }), ...headers },
      signal: timeoutMs ? AbortSignal.any([calledOff, AbortSignal.timeout(timeoutMs)]) : calledOff,
      cache: "no-store",
    });
    if (reply.ok) return await read(reply);
    const said = await reply.json().catch(() => null);
    problem = { message: `The service answered ${reply.status}.`, ...said?.error, status: reply.status };
  } catch {
    // The browser's own words, such as "Failed to fetch", help nobody.
  } finally {
    if (method !== "GET") cache.clear();
  }
  throw new ServiceError(problem, { method, isStale: calledOff.aborted });
}

export const request = (method, path, options = {}) =>
  call(method, path, async (reply) => ({ body: await reply.json(), headers: reply.headers }), options);

const asJson = (reply) => reply.json();
export const get = (path, query) => call("GET", path, asJson, { query });
export const post = (path, body = {}) => call("POST", path, asJson, { body });
export const remove = (path) => call("DELETE", path, asJson, {});

// For what changes slowly or costs much. Any write from this page empties the cache.
export function getCached(path, query) {
  const url = urlOf(path, query);
  if (!cache.has(url)) {
    const reply = get(path, query), drop = () => cache.get(url) === reply && cache.delete(url);
    cache.set(url, reply);
    reply.then(() => setTimeout(drop, CACHE_MS), drop);
  }
  return cache.get(url);
}

// For a part of a view that may fail alone, as when the file store or the broker is down.
export const orProblem = (reply) => reply.catch((error) => {
  if (!error.code || error.status === 401) throw error;
  return { problem: error.message };
});

export function upload(path, fields, { onProgress, signal } = {}) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.set(name, value);
  return call("POST", path, asJson, { body, signal, timeoutMs: 0, transport: fetchWithProgress(onProgress) });
}

// `fetch` does not say how much of a body has been sent.
const fetchWithProgress = (onProgress) => (url, { method, body, headers, signal }) => new Promise((resolve, reject) => {
  signal.throwIfAborted();
  const sending = new XMLHttpRequest();
  sending.open(method, url);
  for (const [name, value] of Object.entries(headers)) sending.setRequestHeader(name, value);
  sending.upload.onprogress = ({ loaded, total }) => onProgress?.(loaded / total);
  sending.onload = () => resolve(new Response(sending.response || null, { status: sending.status }));
  sending.onerror = sending.onabort = reject;
  signal.addEventListener("abort", () => sending.abort());
  sending.send(body);
});

// Saves a reply as a file, after any `prefix`. A plain link cannot send a key.
export async function download(path, name, query, prefix = "") {
  const content = await call("GET", path, (reply) => reply.blob(), { query, timeoutMs: 0 });
  const href = URL.createObjectURL(new Blob([prefix, content], { type: content.type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

// Yields the lines of a reply as they arrive, in lists of as many as have.
async function* linesAsTheyArrive(path, signal, headers) {
  const open = (reply) => reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const mine = session.signal, reader = await call("GET", path, open, { headers, signal, timeoutMs: 0 });
  const cutShort = () => Promise.reject(new ServiceError(NO_ANSWER, { method: "GET", isStale: mine.aborted || signal?.aborted }));
  try {
    for (let read, rest = ""; !(read = await reader.read().catch(cutShort)).done; ) {
      const whole = read.value.split("\n");
      whole[0] = rest + whole[0];
      rest = whole.pop();
      yield whole;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function* lines(path, signal) {
  for await (const some of linesAsTheyArrive(path, signal)) yield* some;
}

// Yields lists of server-sent events, each with its `id`, `name` and `data`. EventSource cannot send a key.
export async function* events(path, { lastId, signal }) {
  let fields = {};
  for await (const some of linesAsTheyArrive(path, signal, lastId && { "Last-Event-ID": lastId })) {
    const arrived = [];
    for (const line of some) {
      const colon = line.indexOf(": ");
      if (line) fields[line.slice(0, colon)] = line.slice(colon + 2);
      else if (fields.data) {
        arrived.push({ id: fields.id, name: fields.event, data: JSON.parse(fields.data) });
        fields = {};
      }
    }
    yield arrived;
  }
}
