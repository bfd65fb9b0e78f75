// Finds out what the server runs, and asks for its API key when it wants one.

import { fetchModel, measure, server } from "./api.js";
import { byId, counted, showError } from "./dom.js";

export const takesImages = () => !document.body.classList.contains("text-only");

export function connect({ onNewKey }) {
  server.addEventListener("unauthorized", () => {
    byId("key-form").hidden = false;
    byId("key").focus();
  });
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    server.key = byId("key").value.trim();
    byId("key-form").hidden = true;
    byId("message").focus();
    showError("");
    describeServer();
    onNewKey();
  });
  describeServer();
}

async function describeServer() {
  try {
    const { id, max_model_len } = await fetchModel();
    server.model = id;
    byId("model").textContent = id;
    byId("model").title = `${id}, with a context of ${counted(max_model_len, "token")}`;
    byId("model").hidden = false;
    document.body.classList.toggle("text-only", await refusesImages());
  } catch (error) {
    showError(error.message);
  }
}

/** Trying one covers both a text-only model and an image limit of zero. */
function refusesImages() {
  const url = document.createElement("canvas").toDataURL();
  return measure({ type: "image_url", image_url: { url, detail: "low" } }).then(
    () => false,
    (error) => error.status === 400,
  );
}
