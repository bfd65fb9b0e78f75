// The message being written: its text, its files and the ways in which they arrive.

import { Attachment, LARGEST_FILE } from "./attachment.js";
import { takesFiles } from "./connection.js";
import { byId, showError } from "./dom.js";
import { FileCard } from "./file-card.js";

const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that confirms it

export class Composer {
  #box = byId("message");
  #cards = [];
  #onFiles;
  #reading = Promise.resolve();

  constructor({ onSend, onStop, onFiles }) {
    this.#onFiles = onFiles;
    byId("composer").addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#reading; // a file dropped just now belongs to this message
      onSend();
    });
    byId("stop").addEventListener("click", onStop);
    this.#box.addEventListener("input", () => this.#fit());
    this.#box.addEventListener("keydown", (event) => {
      if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
      if (event.key === "Escape") onStop();
      if (event.key === "Enter" && !event.shiftKey) {
        event.preventDefault();
        byId("composer").requestSubmit();
      }
    });
    addEventListener("resize", () => this.#fit());
    byId("draft-files").addEventListener("change", onFiles);
    this.#acceptRemovals();
    this.#acceptPicks();
    this.#acceptPastes();
    this.#acceptDrops();
  }

  /** Null while there is nothing to send. */
  get draft() {
    const text = this.#box.value.trim() ? this.#box.value : "";
    return text || this.#cards.length ? { text, cards: this.#cards } : null;
  }

  clear() {
    this.#show("", []);
  }

  /** Puts an unanswered message back, ahead of anything written since. */
  restore({ text, cards }) {
    const joined = [text, this.#box.value].filter(Boolean).join("\n");
    this.#show(joined, [...cards, ...this.#cards]);
  }

  /** Send and Stop each keep a place, so that a late or repeated click cannot hit the other. */
  set answering(answering) {
    if (document.activeElement === byId(answering ? "send" : "stop")) this.#box.focus();
    byId("send").disabled = answering;
    byId("stop").disabled = !answering;
  }

  #show(text, cards) {
    this.#box.value = text;
    this.#cards = cards;
    byId("draft-files").replaceChildren(...cards.map((card) => card.view));
    this.#fit();
  }

  #fit() {
    // If the form shrank while the box is measured, the conversation would scroll.
    const form = byId("composer");
    form.style.minHeight = `${form.offsetHeight}px`;
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
    form.style.minHeight = "";
  }

  #addAll(files) {
    if (!takesFiles()) return showError("This server takes text only, so files cannot be added.");
    showError("");
    for (const file of files) this.#reading = this.#reading.then(() => this.#add(file));
    this.#box.focus();
  }

  async #add(file) {
    if (file.size > LARGEST_FILE) {
      const most = `${LARGEST_FILE / 2 ** 20} MiB`;
      return showError(`${file.name} is larger than ${most}, which is all that a page can send. Add a part of it.`);
    }
    let card;
    try {
      card = new FileCard(await Attachment.read(file));
    } catch {
      return showError(`${file.name} cannot be read. If it is a folder, add the files inside it.`);
    }
    this.#cards = [...this.#cards, card];
    const list = byId("draft-files");
    list.append(card.view);
    this.#onFiles().then(() => list.scrollTo(0, list.scrollHeight));
  }

  #acceptRemovals() {
    byId("draft-files").addEventListener("click", ({ target }) => {
      const view = target.closest(".remove")?.closest(".file");
      if (!view) return;
      this.#cards = this.#cards.filter((card) => card.view !== view);
      view.remove();
      showError(""); // it may have been about this file
      this.#box.focus();
      this.#onFiles();
    });
  }

  #acceptPicks() {
    const picker = byId("picker");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#addAll(picker.files);
      picker.value = ""; // so that the same file can be picked again
    });
  }

  #acceptPastes() {
    document.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs put a picture of the copied text beside the text itself.
      const isRichText = types.includes("text/plain") && types.includes("text/rtf");
      if (!files.length || isRichText) return;
      event.preventDefault();
      this.#addAll(files);
    });
  }

  #acceptDrops() {
    const hint = byId("drop-hint");
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    document.addEventListener("dragover", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      hint.hidden = !takesFiles();
    });
    document.addEventListener("dragleave", (event) => {
      if (!event.relatedTarget) hint.hidden = true;
    });
    document.addEventListener("drop", (event) => {
      hint.hidden = true;
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.#addAll(event.dataTransfer.files);
    });
  }
}
