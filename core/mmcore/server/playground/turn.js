// A question and its answer on the page, with the answer's speed and cost.

import { copyText } from "./clipboard.js";
import { showCode } from "./code-dialog.js";
import { element, fromTemplate } from "./dom.js";

const COPIED_MILLISECONDS = 1500;

export class Turn {
  view = fromTemplate("turn-template");
  answer = "";
  #answerView = this.view.querySelector(".answer");
  #started = performance.now();
  #first;
  #last;
  #finish;

  constructor(question, request) {
    this.question = question;
    this.view.querySelector(".files").append(...question.attachments.map(({ card }) => card));
    this.view.querySelector(".question").textContent = question.text;
    this.#answerView.classList.toggle("json", "response_format" in request);
    this.view.querySelector(".code").addEventListener("click", () => showCode(request));
    this.view.querySelector(".copy").addEventListener("click", () => this.#copy());
  }

  add({ text, finish, usage, time }) {
    this.#answerView.append(/\S/.test(this.answer) ? text : text.trimStart());
    this.answer += text;
    this.#finish ??= finish;
    if (!usage) return;
    this.#last = { time, tokens: usage.completion_tokens };
    // Tokens that arrive together with the first say nothing about the speed.
    if (!this.#first || this.#first.time === time) this.#first = this.#last;
    this.#showFigures(usage);
  }

  /** Without a note, the answer ended by itself. */
  end(note) {
    const cut = this.#finish === "length" ? "Cut off at the token limit." : "";
    const empty = this.answer.trim() ? "" : "The answer is empty.";
    this.view.querySelector(".note").textContent = note ?? (cut || empty);
    this.#answerView.setAttribute("aria-busy", false);
    const isJson = this.#finish === "stop" && this.#answerView.classList.contains("json");
    if (isJson) this.#answerView.textContent = indented(this.answer);
  }

  #showFigures({ prompt_tokens, completion_tokens, prompt_tokens_details }) {
    const wait = this.#first.time - this.#started;
    const seconds = (this.#last.time - this.#first.time) / 1000;
    const speed = (this.#last.tokens - this.#first.tokens) / seconds;
    const cached = prompt_tokens_details?.cached_tokens;
    const number = (value) => value.toLocaleString("en");
    const figures = [
      [wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(2)} s`, "to first token"],
      ...(speed > 0 ? [[speed.toFixed(1), "tokens/s"]] : []),
      [number(prompt_tokens), cached ? `in (${number(cached)} cached)` : "in"],
      [number(completion_tokens), "out"],
    ];
    const items = figures.map(([value, unit]) => element("li", element("b", value), ` ${unit}`));
    this.view.querySelector(".figures").replaceChildren(...items);
  }

  async #copy() {
    const label = this.view.querySelector(".copy span");
    label.textContent = (await copyText(this.answer)) ? "Copied" : "Not copied";
    setTimeout(() => (label.textContent = "Copy"), COPIED_MILLISECONDS);
  }
}

/** It only moves whitespace. Parsing would round long numbers and reorder numeric keys. */
function indented(json) {
  const tokens = json.match(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|\S/g) ?? [];
  let depth = 0;
  const newLine = (change) => `\n${"  ".repeat((depth += change))}`;
  const spaced = tokens.map((token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    return token === ":" ? ": " : token;
  });
  return spaced.join("");
}
