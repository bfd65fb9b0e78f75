// The server's routes.

import { readEvents } from "./events.js";

/** Relative to the page, for a path prefix; without a user and password, which fetch refuses. */
export const urlOf = (path) => new URL(path, location.origin + location.pathname).href;

/** `model` is set once the server has answered. It fires "unauthorized" on each 401. */
export const server = Object.assign(new EventTarget(), { model: undefined, key: "" });

const CUT_OFF = "The connection closed before the answer was complete.";

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (server.key) {
    // A header holds bytes, and the server compares UTF-8.
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(server.key))}`;
  }
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(urlOf(path), options).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) server.dispatchEvent(new Event("unauthorized"));
  throw Object.assign(new Error(await explain(response)), { status: response.status });
}

async function explain(response) {
  if (response.status === 401) {
    return server.key
      ? "The server refused this API key. Check it and enter it again."
      : "This server needs an API key. Enter it to go on.";
  }
  const content = await response.json().catch(() => null); // a proxy may answer in HTML
  return content?.error?.message ?? `The server answered ${response.status} ${response.statusText}`;
}

export async function fetchModel() {
  return (await (await call("v1/models")).json()).data[0];
}

/** The tiles and tokens of each image or page in one content part. */
export async function measure(part, fields, signal) {
  const body = { messages: [{ role: "user", content: [part] }], ...fields };
  return (await (await call("tokenize", body, signal)).json()).images;
}

/** Yields the answer's pieces. Each carries the usage so far, so a stopped answer has figures too. */
export async function* streamChat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const response = await call("v1/chat/completions", { ...request, stream_options }, signal);
  try {
    for await (const { data, time } of readEvents(response.body)) {
      if (data === "[DONE]") return;
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Error(error.message);
      yield { text: choices[0]?.delta.content ?? "", finish: choices[0]?.finish_reason, usage, time };
    }
  } catch (error) {
    if (!(error instanceof TypeError)) throw error; // fetch's name for a network failure
  }
  throw new Error(CUT_OFF);
}
