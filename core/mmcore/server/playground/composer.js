// The message being written: its text, its files and the ways in which they arrive.

import { Attachment } from "./attachment.js";
import { takesImages } from "./connection.js";
import { byId, showError } from "./dom.js";

const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that confirms it

export class Composer {
  #box = byId("message");
  #attachments = [];
  #reading = Promise.resolve();

  constructor({ onSend, onStop }) {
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
    this.#acceptPicks();
    this.#acceptPastes();
    this.#acceptDrops();
  }

  /** Null while there is nothing to send. */
  get draft() {
    const text = this.#box.value.trim() ? this.#box.value : "";
    return text || this.#attachments.length ? { text, attachments: this.#attachments } : null;
  }

  clear() {
    this.#show("", []);
  }

  /** Puts an unanswered message back, ahead of anything written since. */
  restore({ text, attachments }) {
    const joined = [text, this.#box.value].filter(Boolean).join("\n");
    this.#show(joined, [...attachments, ...this.#attachments]);
  }

  set answering(answering) {
    const leaving = byId(answering ? "send" : "stop");
    if (document.activeElement === leaving) this.#box.focus();
    byId("send").hidden = answering;
    byId("stop").hidden = !answering;
  }

  #show(text, attachments) {
    this.#box.value = text;
    this.#attachments = attachments;
    byId("draft-files").replaceChildren(...attachments.map(({ card }) => card));
    this.#fit();
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }

  #addAll(files) {
    if (!takesImages()) return showError("This server takes text only, so files cannot be added.");
    showError("");
    for (const file of files) this.#reading = this.#reading.then(() => this.#add(file));
    this.#box.focus();
  }

  async #add(file) {
    let attachment;
    try {
      attachment = await Attachment.read(file);
    } catch {
      return showError(`${file.name} cannot be read. If it is a folder, add the files inside it.`);
    }
    attachment.card.querySelector(".remove").addEventListener("click", () => {
      this.#attachments = this.#attachments.filter((other) => other !== attachment);
      attachment.card.remove();
      this.#box.focus();
    });
    this.#attachments = [...this.#attachments, attachment];
    const list = byId("draft-files");
    list.append(attachment.card);
    attachment.showCost().then(() => list.scrollTo(0, list.scrollHeight));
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
      hint.hidden = !takesImages();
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
