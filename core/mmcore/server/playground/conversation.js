// The turns so far, the request that continues them, and the answer under way.

import { server, streamChat } from "./api.js";
import { announce, byId, showError } from "./dom.js";
import { answerFields, imageFields, systemMessages } from "./settings.js";
import { Turn } from "./turn.js";

const NEAR_THE_END_PIXELS = 60;

export class Conversation {
  #turns = [];
  #abort = null;

  get answering() {
    return this.#abort !== null;
  }

  get attachments() {
    return this.#turns.flatMap((turn) => turn.question.attachments);
  }

  /** With no new question, it asks the last one again. Null if there is none. */
  request(question) {
    const messages = this.#turns.flatMap((turn) => [
      userMessage(turn.question),
      { role: "assistant", content: turn.answer },
    ]);
    if (question) messages.push(userMessage(question));
    else messages.pop();
    if (!messages.length) return null;
    return {
      model: server.model,
      messages: [...systemMessages(), ...messages],
      ...answerFields(),
      ...imageFields(),
      stream: true,
    };
  }

  /** False if it failed or was stopped before any text: the question then leaves the page. */
  async ask(question, request) {
    const turn = new Turn(question, request);
    const { signal } = (this.#abort = new AbortController());
    this.#turns.push(turn);
    byId("turns").append(turn.view);
    scrollToEnd();
    announce("Answering…");
    let interruption;
    try {
      for await (const piece of streamChat(request, signal)) following(() => turn.add(piece));
    } catch (error) {
      interruption = signal.aborted ? "Stopped." : "Interrupted.";
      if (!signal.aborted) showError(error.message);
    }
    this.#abort = null;
    if (!this.#turns.includes(turn)) return true; // a new chat has begun
    following(() => turn.end(interruption));
    announce(interruption ?? turn.answer); // once, and not token by token
    if (turn.answer || !interruption) return true;
    this.#turns.pop();
    turn.view.remove();
    return false;
  }

  stop() {
    this.#abort?.abort();
  }

  clear() {
    this.stop();
    this.#turns = [];
    byId("turns").replaceChildren();
  }
}

function userMessage({ text, attachments }) {
  const parts = attachments.map((attachment) => attachment.part());
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: attachments.length ? parts : text };
}

function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

/** Keeps the end in view through a change, unless the reader has scrolled up. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PIXELS) scrollToEnd();
}
