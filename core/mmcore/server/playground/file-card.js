// A file on the page: its thumbnail and tiles, or its frames, and its cost.

import { isRefusal, measure, previewVideos, server } from "./api.js";
import { takesVideo } from "./connection.js";
import { counted, element, fromTemplate } from "./dom.js";
import { frameItems, videoNote, videoSummary } from "./frames.js";
import { videoFields } from "./request.js";
import { reworded } from "./wording.js";

const MOST_LOPSIDED = 6; // a sliver is drawn squashed, so that its tiles stay visible

export class FileCard {
  view = fromTemplate("file-template");
  #check;

  /** `cost` has the tiles and tokens of each page, or the usage of a video, if they are known. */
  constructor(file, cost) {
    this.file = file;
    this.#find(".name").textContent = this.#find(".name").title = file.name;
    this.#find(".kind").textContent = /\.(\w{1,4})$/.exec(file.name)?.[1].toUpperCase();
    this.#find(".remove").setAttribute("aria-label", `Remove ${file.name}`);
    this.#find(".frame img").addEventListener("load", () => this.#uncover());
    this.#find(".frames").setAttribute("aria-label", `Frames taken from ${file.name}`);
    this.#find(".as-video input").addEventListener("change", ({ target }) => {
      file.isVideo = target.checked;
      this.#forgetCost();
    });
    this.#showThumbnail();
    if (cost) this.#showCost(cost);
  }

  /** Takes one of `previewVideos`. The thumbnails go with the file, whose storage has room. */
  showVideo({ thumbnails, timestamps, ...cost }) {
    this.file.amend({ thumbnails });
    this.#showCost(cost);
  }

  /** Shows what the file costs under those settings. Resolves to the error if there is one. */
  check(settings) {
    const key = JSON.stringify([settings, server.instance, this.#find(".as-video input").checked]);
    if (this.#check?.key !== key) {
      const check = (this.#check = { key });
      check.outcome = this.#measure(settings, () => this.#check === check);
    }
    return this.#check.outcome;
  }

  async #measure(settings, isLatest) {
    this.#caption("Counting tokens…");
    try {
      await this.file.describe();
      this.#showThumbnail();
      const part = this.file.part(settings.lowDetail);
      if (!this.file.isVideo) {
        const cost = await measure(part, settings.fields);
        if (isLatest()) this.#showCost(cost);
      } else if (takesVideo()) {
        const messages = [{ role: "user", content: [part] }];
        const fields = { ...settings.fields, ...videoFields(settings), max_tokens: settings.maxTokens };
        const [video] = await previewVideos({ messages, ...fields });
        if (isLatest()) this.showVideo(video);
      } else {
        throw new Error(`This model takes no video. Remove '${this.file.name}', or serve a model that does.`);
      }
      return null;
    } catch (cause) {
      const error = new Error(reworded(cause.message, [this.file]));
      if (!isLatest()) return error;
      this.#forgetCost();
      this.#caption(error.message, true);
      if (!isRefusal(cause)) this.#check = null; // the next check asks again
      return error;
    }
  }

  #showThumbnail() {
    const { thumbnail, may_be_animated } = this.file.description ?? {};
    if (thumbnail) this.#find(".frame img").src ||= thumbnail;
    this.#find(".as-video").hidden = !may_be_animated;
    this.#find(".as-video input").checked = Boolean(may_be_animated && this.file.isVideo);
  }

  #forgetCost() {
    this.cost = undefined;
    this.view.classList.remove("video");
    for (const part of [".tiles", ".frames", ".taken"]) this.#find(part).replaceChildren();
  }

  #uncover() {
    const image = this.#find(".frame img");
    image.hidden = false;
    this.#find(".kind").hidden = true;
    const aspect = Math.max(image.naturalWidth / image.naturalHeight, 1 / MOST_LOPSIDED);
    this.#find(".frame").style.setProperty("--aspect", Math.min(aspect, MOST_LOPSIDED));
  }

  #showCost(cost) {
    this.cost = cost;
    if (Array.isArray(cost)) return this.#showTiles(cost);
    const { thumbnails = [] } = this.file.description ?? {};
    this.view.classList.add("video");
    this.#find(".frames").replaceChildren(...frameItems(thumbnails));
    this.#find(".taken").textContent = videoNote(cost, thumbnails.length);
    this.#caption(videoSummary(cost));
  }

  #showTiles(cost) {
    const { columns, rows } = cost[0];
    const tiles = this.#find(".tiles");
    tiles.style.setProperty("--columns", columns);
    tiles.style.setProperty("--rows", rows);
    tiles.replaceChildren(...Array.from({ length: columns * rows }, () => element("span")));
    this.#caption(summary(cost, this.file.hasPages));
  }

  #caption(text, failed = false) {
    this.#find(".cost").textContent = text;
    this.#find(".cost").classList.toggle("failed", failed);
  }

  #find(selector) {
    return this.view.querySelector(selector);
  }
}

function summary(images, hasPages) {
  const total = (field) => images.reduce((sum, image) => sum + image[field], 0);
  const { columns, rows } = images[0];
  const tiles = columns * rows === 1 ? "Whole image" : `${columns} × ${rows} tiles`;
  const attended = total("cross_attention_tokens");
  return [
    hasPages ? counted(images.length, "page") : tiles,
    counted(total("tokens"), "token"),
    ...(attended ? [`${attended.toLocaleString("en")} by cross-attention`] : []),
  ].join(" · ");
}
