// A question and its answer on the page, with the answer's speed and cost.

import { copyText } from "./clipboard.js";
import { counted, element, fromTemplate, patch } from "./dom.js";
import { markdown } from "./markdown.js";

const COPIED_MILLISECONDS = 1500;

export class Turn {
  view = fromTemplate("turn-template");
  #started;
  #first;
  #last;
  #frame;

  /** `state` is plain data, which a reload keeps. With a `note`, even an empty one, it has ended. */
  constructor(question, state, { onCode, onRetry }) {
    this.question = question;
    this.state = { answer: "", thoughts: "", change: "", figures: [], ...state };
    this.#find(".files").append(...question.cards.map((card) => card.view));
    this.#find(".question").textContent = question.text;
    this.#find(".code").addEventListener("click", onCode);
    this.#find(".retry").addEventListener("click", onRetry);
    this.#find(".copy").addEventListener("click", () => this.#copy());
    this.#find(".plain").addEventListener("click", ({ currentTarget: button }) => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      this.#render();
    });
    this.#render();
  }

  get answer() {
    return this.state.answer;
  }

  get settings() {
    return this.state.settings;
  }

  get hasText() {
    return this.answer !== "" || this.state.thoughts !== "";
  }

  /** The answer without Markdown's marks. */
  get spoken() {
    return this.#find(".answer").innerText || this.answer;
  }

  /** Call it as the request leaves. */
  begin(settings, earlier) {
    const { model, takesImages, takesVideo } = settings;
    const isNew = earlier.length && earlier.at(-1).settings.model !== model;
    const files = earlier.flatMap((turn) => turn.question.cards.map((card) => card.file));
    const leftOut = files.filter((file) => !(file.isVideo ? takesVideo : takesImages));
    const [takes, kind] = takesImages ? ["no video", "videos"] : takesVideo ? ["no images", "images"] : ["text only", "files"];
    const change = [
      isNew ? `The server now runs ${model}.` : "",
      leftOut.length ? `It takes ${takes}, so earlier ${kind} are left out.` : "",
    ];
    Object.assign(this.state, { settings, change: change.join(" ").trim() });
    this.#started = performance.now();
    this.#render();
  }

  /** For a video of an earlier turn, whose card still shows what was taken then. */
  noteThinned(name, frames) {
    const note = `To fit the context, '${name}' was thinned to ${counted(frames, "frame")} for this answer.`;
    if (!this.state.change.includes(note)) this.state.change = `${this.state.change} ${note}`.trim();
  }

  add({ text, thought, finish, usage, time }) {
    // The thoughts are open until the answer starts, and then the reader's to open.
    if (thought && !this.state.thoughts) this.#find(".thoughts").open = true;
    if (text.trim() && !this.answer.trim()) this.#find(".thoughts").open = false;
    this.state.answer += text;
    this.state.thoughts += thought;
    this.state.finish ??= finish;
    if (usage) this.#count(usage, time);
    this.#frame ??= requestAnimationFrame(() => this.#render());
  }

  /** Without a note, the answer ended by itself. */
  end(note) {
    const cut = this.state.finish === "length" ? "Cut off at the token limit." : "";
    const empty = this.answer.trim() ? "" : "The answer is empty.";
    this.state.note = note ?? (cut || empty);
    this.#render();
  }

  #count({ prompt_tokens, completion_tokens, prompt_tokens_details }, time) {
    this.#last = { time, tokens: completion_tokens };
    // Tokens that arrive together with the first say nothing about the speed.
    if (!this.#first || this.#first.time === time) this.#first = this.#last;
    const wait = this.#first.time - this.#started;
    const seconds = (this.#last.time - this.#first.time) / 1000;
    const speed = (this.#last.tokens - this.#first.tokens) / seconds;
    const cached = prompt_tokens_details?.cached_tokens;
    const number = (value) => value.toLocaleString("en");
    this.state.figures = [
      [wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(2)} s`, "to first token"],
      ...(speed > 0 ? [[speed.toFixed(1), "tokens/s"]] : []),
      [number(prompt_tokens), cached ? `in (${number(cached)} cached)` : "in"],
      [number(completion_tokens), "out"],
    ];
  }

  #render() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const { thoughts, change, figures, note } = this.state;
    const isJson = "response_format" in this.settings.fields;
    this.#find(".change").textContent = change;
    this.#find(".thoughts").hidden = !thoughts.trim();
    patch(this.#find(".thoughts div"), element("div", thoughts.trim()));
    patch(this.#find(".answer"), this.#formatted(isJson));
    this.#find(".answer").classList.toggle("json", isJson);
    this.#find(".answer").setAttribute("aria-busy", note === undefined);
    this.#find(".note").textContent = note ?? "";
    this.#find(".retry").hidden = !note;
    this.#find(".plain").hidden = isJson;
    const items = figures.map(([value, unit]) => element("li", element("b", value), ` ${unit}`));
    this.#find(".figures").replaceChildren(...items);
  }

  #formatted(isJson) {
    const text = this.answer.trimStart();
    if (isJson && this.state.finish === "stop") return element("div", indented(text));
    const isPlain = isJson || this.#find(".plain").getAttribute("aria-pressed") === "true";
    return isPlain ? element("div", text) : markdown(text);
  }

  async #copy() {
    const label = this.#find(".copy span");
    label.textContent = (await copyText(this.answer)) ? "Copied" : "Not copied";
    setTimeout(() => (label.textContent = "Copy"), COPIED_MILLISECONDS);
  }

  #find(selector) {
    return this.view.querySelector(selector);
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
