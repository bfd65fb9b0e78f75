// Follows what the server runs, through restarts, and asks for its API key when it wants one.

import { fetchModel, isRefusal, measure, server, UNREACHABLE } from "./api.js";
import { byId, counted, showError } from "./dom.js";

const RETRY_MILLISECONDS = 2000;

let wasLost = false;
let retry;
let takes = { images: true, video: true }; // until the server has said

export const takesImages = () => takes.images;
export const takesVideo = () => takes.video;
export const takesFiles = () => takes.images || takes.video;

/** The server fires "ready" when it is first found, has been restarted, or is back. */
export function connect() {
  const greet = () => refresh().catch((error) => showError(error.message));
  const look = () => refresh().catch(() => {}); // nobody has asked for anything
  server.addEventListener("unreachable", () => {
    wasLost = true;
    clearTimeout(retry);
    retry = setTimeout(look, RETRY_MILLISECONDS);
  });
  server.addEventListener("unauthorized", () => {
    wasLost = true;
    byId("key-form").hidden = false;
    byId("key").focus();
  });
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    server.key = byId("key").value.trim();
    byId("key-form").hidden = true;
    byId("message").focus();
    showError("");
    greet();
  });
  addEventListener("focus", look); // the user may have been away to restart it
  greet();
}

export async function refresh(signal) {
  const model = await fetchModel(signal);
  const instance = JSON.stringify(model); // it has the time at which the server started
  if (instance === server.instance && !wasLost) return;
  takes = { images: !(await refusesImages(signal)), video: Boolean(model.input_modalities?.includes("video")) };
  document.body.classList.toggle("text-only", !takesFiles());
  document.body.classList.toggle("takes-video", takes.video);
  Object.assign(server, { model: model.id, instance });
  wasLost = false;
  byId("model").textContent = model.id;
  byId("model").title = `${model.id}, with a context of ${counted(model.max_model_len, "token")}`;
  byId("model").hidden = false;
  if (byId("error").textContent === UNREACHABLE) showError("");
  server.dispatchEvent(new Event("ready"));
}

/** Trying one covers both a text-only model and an image limit of zero. */
async function refusesImages(signal) {
  const url = document.createElement("canvas").toDataURL();
  try {
    await measure({ type: "image_url", image_url: { url, detail: "low" } }, {}, signal);
    return false;
  } catch (error) {
    if (isRefusal(error)) return true;
    throw error;
  }
}
