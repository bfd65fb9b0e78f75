// An image, a PDF or a video. Its bytes are sent as they are, and the server says what they hold.

import { describeFile, isRefusal } from "./api.js";

export const LARGEST_FILE = 360 * 2 ** 20; // a browser's strings hold no more, in base64
const HEAD_CHARACTERS = 2048;

export class Attachment {
  #describing;

  static async read(file) {
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
    const id = crypto.getRandomValues(new Uint32Array(4)).join("-"); // randomUUID needs https
    return new Attachment({ id, name: file.name, type: file.type, base64: url.split(",")[1] ?? "" });
  }

  /**
   * `type` is the browser's guess. `description` is the server's: the format, the number of pages
   * and a thumbnail or, for a `video`, its media type and `thumbnails`.
   */
  constructor({ id, name, type, base64, description }) {
    Object.assign(this, { id, name, type, base64, description });
  }

  get hasPages() {
    return this.description?.format === "PDF" || this.description?.pages > 1;
  }

  get isVideo() {
    return Boolean(this.description?.video);
  }

  /** For an animation, which may be either. */
  set isVideo(isVideo) {
    this.amend({ video: isVideo && `image/${this.description.format.toLowerCase()}` });
  }

  /** It makes a new description, by which the storage sees the change. */
  amend(fields) {
    this.description = { ...this.description, ...fields };
  }

  /** Asks the server, unless it has already said. */
  async describe() {
    if (this.description) return;
    this.#describing ??= this.#ask().finally(() => (this.#describing = null));
    const description = await this.#describing;
    this.description ??= description;
  }

  /** A `file` part takes anything, but other servers take a photo only as `image_url`. */
  part(lowDetail) {
    const detail = lowDetail ? { detail: "low" } : {};
    if (this.isVideo) return { type: "video_url", video_url: { url: this.#url(), ...detail } };
    return this.description && !this.hasPages
      ? { type: "image_url", image_url: { url: this.#url(), ...detail } }
      : { type: "file", file: { filename: this.name, file_data: this.#url(), ...detail } };
  }

  /** A video is known by its first bytes, which saves uploading it once more. */
  async #ask() {
    if (this.type?.startsWith("video/")) {
      try {
        const known = await describeFile(this.name, this.#url(this.base64.slice(0, HEAD_CHARACTERS)));
        if (known.video) return known;
      } catch (error) {
        if (!isRefusal(error)) throw error;
      }
    }
    return describeFile(this.name, this.#url());
  }

  #url(base64 = this.base64) {
    const format = this.description?.format?.toLowerCase() ?? "octet-stream";
    const kind = this.description && format !== "pdf" ? "image" : "application";
    return `data:${this.description?.video || `${kind}/${format}`};base64,${base64}`;
  }
}
