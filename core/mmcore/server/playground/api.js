// The server's routes.

import { readEvents } from "./events.js";

/** Relative to the page, for a path prefix; without a user and password, which fetch refuses. */
export const urlOf = (path) => new URL(path, location.origin + location.pathname).href;

/**
 * `model` is set once the server has answered, and `instance` changes when it is restarted.
 * It fires "unauthorized" on each 401, and "unreachable" when a request gets no answer.
 */
export const server = Object.assign(new EventTarget(), { model: undefined, instance: "", key: "" });

export const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";
const CUT_OFF = "The connection closed before the answer was complete.";
const GATEWAY_FAILURES = [502, 503, 504]; // how a proxy says that the server is down

/** Whether the request itself is at fault, so that sending it again would not help. */
export const isRefusal = (error) => error.status === 400 || error.status === 413;

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (server.key) {
    // A header holds bytes, and the server compares UTF-8.
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(server.key))}`;
  }
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(urlOf(path), options).catch(() => null);
  if (response?.ok) return response;
  const { error } = (await response?.json().catch(() => null)) ?? {}; // a proxy may answer in HTML
  signal?.throwIfAborted();
  if (!response || (!error && GATEWAY_FAILURES.includes(response.status))) {
    server.dispatchEvent(new Event("unreachable"));
    throw new Error(UNREACHABLE);
  }
  if (response.status === 401) server.dispatchEvent(new Event("unauthorized"));
  throw Object.assign(new Error(explain(response, error)), { status: response.status });
}

function explain({ status, statusText }, error) {
  if (status !== 401) return error?.message ?? `The server answered ${status} ${statusText}`;
  return server.key
    ? "The server refused this API key. Check it and enter it again."
    : "This server needs an API key. Enter it to go on.";
}

export async function fetchModel(signal) {
  return (await (await call("v1/models", undefined, signal)).json()).data[0];
}

/** A file's format, its number of pages and a thumbnail. A damaged file is refused.
 * Of a video, it gives only the media type, as `video`. */
export async function describeFile(filename, file_data) {
  return (await call("playground/file", { filename, file_data })).json();
}

/** Throws if the server could not enforce it. */
export async function checkFormat(response_format) {
  await call("playground/schema", { response_format });
}

/** The tiles and tokens of each image or page in one content part. */
export async function measure(part, fields, signal) {
  const body = { messages: [{ role: "user", content: [part] }], ...fields };
  return (await (await call("tokenize", body, signal)).json()).images;
}

/** What a chat request would take from each of its videos, from the one at `first_video` on. */
export async function previewVideos(request, first_video = 0) {
  const { messages, max_tokens, max_image_tokens, mm_processor_kwargs } = request;
  const body = { messages, max_tokens, max_image_tokens, mm_processor_kwargs, first_video };
  return (await (await call("playground/videos", body)).json()).videos;
}

/** Yields the answer's pieces. Each carries the usage so far, so a stopped answer has figures too. */
export async function* streamChat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const response = await call("v1/chat/completions", { ...request, stream_options }, signal);
  try {
    for await (const { data, time } of readEvents(response.body)) {
      if (data === "[DONE]") return;
      const { error, choices, usage, videos } = JSON.parse(data);
      if (error) throw new Error(error.message);
      const { delta = {}, finish_reason: finish } = choices[0] ?? {};
      const thought = delta.reasoning ?? delta.reasoning_content ?? "";
      yield { text: delta.content ?? "", thought, finish, usage, videos, time };
    }
  } catch (error) {
    if (!(error instanceof TypeError)) throw error; // fetch's name for a network failure
  }
  throw new Error(CUT_OFF);
}
