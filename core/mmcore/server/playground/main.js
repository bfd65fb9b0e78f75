// Joins the page's parts.

import { setUpCodeDialog, showCode } from "./code-dialog.js";
import { Composer } from "./composer.js";
import { connect } from "./connection.js";
import { Conversation } from "./conversation.js";
import { announce, byId, showError } from "./dom.js";
import { BadSetting, openPanel, setUpSettings } from "./settings.js";

const conversation = new Conversation();
const composer = new Composer({ onSend: send, onStop: () => conversation.stop() });

/** Null, with the reason on the page, if there is no request to make. */
function nextRequest() {
  try {
    const request = conversation.request(composer.draft);
    showError(request ? "" : "Write a message first.");
    return request;
  } catch (error) {
    if (!(error instanceof BadSetting)) throw error;
    showError(error.message);
    error.reveal();
    return null;
  }
}

async function send() {
  const question = composer.draft;
  const request = question && !conversation.answering && nextRequest();
  if (!request) return;
  openPanel(false);
  composer.clear();
  composer.answering = true;
  if (!(await conversation.ask(question, request))) composer.restore(question);
  composer.answering = false;
}

/** Image settings apply to the whole conversation, so every file's cost may change. */
function showCosts() {
  const attachments = [...conversation.attachments, ...(composer.draft?.attachments ?? [])];
  for (const attachment of attachments) attachment.showCost();
}

byId("draft-code").addEventListener("click", () => {
  const request = nextRequest();
  if (request) showCode(request);
});
byId("new-chat").addEventListener("click", () => {
  conversation.clear();
  openPanel(false);
  showError("");
  announce("New chat.");
  byId("message").focus();
});
setUpSettings({ onImageChange: showCosts });
setUpCodeDialog();
connect({ onNewKey: showCosts });
