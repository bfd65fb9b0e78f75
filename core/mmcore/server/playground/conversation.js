// The turns so far, and the answer under way.

import { previewVideos, server, streamChat } from "./api.js";
import { showCode } from "./code-dialog.js";
import { refresh, takesImages, takesVideo } from "./connection.js";
import { announce, byId, showError } from "./dom.js";
import { isThinned } from "./frames.js";
import { chatRequest } from "./request.js";
import { follow } from "./scrolling.js";
import { Turn } from "./turn.js";
import { reworded } from "./wording.js";

const forThisServer = (settings) => ({
  ...settings,
  model: server.model,
  takesImages: takesImages(),
  takesVideo: takesVideo(),
});

export class Conversation {
  turns = [];
  #abort = null;
  #ended = Promise.resolve();
  #onRetry;

  constructor({ onRetry }) {
    this.#onRetry = onRetry;
  }

  get answering() {
    return this.#abort !== null;
  }

  /** With no new question, it asks the last one again. Null if there is none. */
  request(question, settings) {
    const earlier = question ? this.turns : this.turns.slice(0, -1);
    question ??= this.turns.at(-1)?.question;
    return question ? chatRequest(earlier, question, forThisServer(settings)).request : null;
  }

  /** False if it failed or was stopped before any text: the turns then stay as they were. */
  ask(question, settings, { replacingLast = false } = {}) {
    return (this.#ended = this.#run(question, settings, replacingLast));
  }

  /** Resolves once the answer under way has ended. */
  stop() {
    this.#abort?.abort();
    return this.#ended;
  }

  /** `state` is what a turn saved. */
  newTurn(question, state) {
    const onCode = () => {
      const earlier = this.turns.slice(0, this.turns.indexOf(turn));
      showCode(chatRequest(earlier, question, turn.settings).request);
    };
    const turn = new Turn(question, state, { onCode, onRetry: this.#onRetry });
    return turn;
  }

  show(turns) {
    for (const turn of this.turns) if (!turns.includes(turn)) turn.view.remove();
    for (const turn of turns) if (!turn.view.isConnected) byId("turns").append(turn.view);
    this.turns = turns;
    follow();
  }

  async #run(question, settings, replacingLast) {
    const before = this.turns;
    const earlier = replacingLast ? before.slice(0, -1) : before;
    const turn = this.newTurn(question, { settings: forThisServer(settings) });
    const { signal } = (this.#abort = new AbortController());
    this.show([...earlier, turn]);
    announce("Answering…");
    let interruption;
    let files;
    try {
      await refresh(signal);
      await checkFiles(question.cards, settings.images, signal);
      turn.begin(forThisServer(settings), earlier);
      const made = chatRequest(earlier, question, turn.settings);
      files = made.cards.map((card) => card.file);
      for await (const piece of streamChat(made.request, signal)) {
        if (piece.videos) showTaken(piece.videos, made, turn);
        turn.add(piece);
      }
    } catch (error) {
      interruption = signal.aborted ? "Stopped." : "Interrupted.";
      if (!signal.aborted) showError(reworded(error.message, files));
    }
    this.#abort = null;
    turn.end(interruption);
    announce(interruption ?? turn.spoken); // once, and not token by token
    const kept = turn.hasText || !interruption;
    if (!kept) this.show(before);
    return kept;
  }
}

/** Beside the rest of the conversation, a video may get fewer frames than its card showed. */
function showTaken(usages, { request, cards }, turn) {
  const videos = cards.filter((card) => card.file.isVideo);
  const own = videos.filter((card) => turn.question.cards.includes(card));
  const first = videos.length - own.length;
  const changed = videos.filter(({ cost }, index) =>
    ["frames", "tokens"].some((field) => cost?.[field] !== usages[index][field]),
  );
  for (const card of changed) {
    const usage = usages[videos.indexOf(card)];
    if (own.includes(card)) card.showVideo(usage);
    else if (isThinned(usage)) turn.noteThinned(card.file.name, usage.frames);
  }
  if (!own.some((card) => changed.includes(card))) return;
  previewVideos(request, first).then(
    (shown) => own.forEach((card, index) => card.showVideo(shown[index])),
    () => {}, // the figures are right without the thumbnails
  );
}

/** Throws the first file's error. Stop does not wait for the checks. */
async function checkFiles(cards, settings, signal) {
  signal.throwIfAborted();
  const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve([signal.reason])));
  const errors = await Promise.race([stopped, Promise.all(cards.map((card) => card.check(settings)))]);
  const error = errors.find(Boolean);
  if (error) throw error;
}
