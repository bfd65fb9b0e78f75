// An image or a PDF: its part of a message, and its card with tiles and cost.

import { measure } from "./api.js";
import { counted, element, fromTemplate } from "./dom.js";
import { imageFields, lowDetail } from "./settings.js";

const MOST_LOPSIDED = 6; // a sliver is drawn squashed, so that its tiles stay visible

export class Attachment {
  card = fromTemplate("file-template");
  #name;
  #url;
  #isPdf;
  #measuring;

  /** The bytes are sent as they are: the server reads formats that a browser cannot. */
  static async read(file) {
    const isPdf = (await file.slice(0, 5).text()) === "%PDF-";
    const typed = file.slice(0, file.size, isPdf ? "application/pdf" : file.type);
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(typed);
    });
    return new Attachment(file.name, url, isPdf);
  }

  constructor(name, url, isPdf) {
    this.#name = name;
    this.#url = url;
    this.#isPdf = isPdf;
    this.#find(".name").textContent = this.#find(".name").title = name;
    this.#find(".kind").textContent = isPdf ? "PDF" : /\.(\w{1,4})$/.exec(name)?.[1].toUpperCase();
    this.#find(".remove").setAttribute("aria-label", `Remove ${name}`);
    if (!isPdf) this.#preview();
  }

  part() {
    const detail = lowDetail() ? { detail: "low" } : {};
    return this.#isPdf
      ? { type: "file", file: { filename: this.#name, file_data: this.#url, ...detail } }
      : { type: "image_url", image_url: { url: this.#url, ...detail } };
  }

  /** Asks the server how it would tile the file under the present settings. */
  async showCost() {
    this.#measuring?.abort();
    const { signal } = (this.#measuring = new AbortController());
    this.#caption("Counting tokens…");
    try {
      const images = await measure(this.part(), imageFields(), signal);
      this.#drawTiles(images[0]);
      this.#caption(describe(images, this.#isPdf));
    } catch (error) {
      if (signal.aborted) return;
      this.#find(".tiles").replaceChildren();
      this.#caption(error.message, true);
    }
  }

  #preview() {
    const image = this.#find("img");
    image.addEventListener("load", () => {
      image.hidden = false;
      this.#find(".kind").hidden = true;
      this.#shape(image.naturalWidth / image.naturalHeight);
    });
    image.src = this.#url;
  }

  #drawTiles({ columns, rows }) {
    const tiles = this.#find(".tiles");
    tiles.style.setProperty("--columns", columns);
    tiles.style.setProperty("--rows", rows);
    tiles.replaceChildren(...Array.from({ length: columns * rows }, () => element("span")));
    if (this.#find("img").hidden) this.#shape(columns / rows);
  }

  #shape(aspect) {
    const shown = Math.min(Math.max(aspect || 1, 1 / MOST_LOPSIDED), MOST_LOPSIDED);
    this.#find(".frame").style.setProperty("--aspect", shown);
  }

  #caption(text, failed = false) {
    this.#find(".cost").textContent = text;
    this.#find(".cost").classList.toggle("failed", failed);
  }

  #find(selector) {
    return this.card.querySelector(selector);
  }
}

function describe(images, isPdf) {
  const total = (field) => images.reduce((sum, image) => sum + image[field], 0);
  const { columns, rows } = images[0];
  const tiles = columns * rows === 1 ? "Whole image" : `${columns} × ${rows} tiles`;
  const attended = total("cross_attention_tokens");
  return [
    isPdf ? counted(images.length, "page") : tiles,
    counted(total("tokens"), "token"),
    ...(attended ? [`${attended.toLocaleString("en")} by cross-attention`] : []),
  ].join(" · ");
}
