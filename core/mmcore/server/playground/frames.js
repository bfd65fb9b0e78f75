// The frames that were taken from a video, and the words for them.

import { counted, element } from "./dom.js";

/** Such as 0:07.5 or 1:02:03. */
export function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  const [hours, minutes] = [Math.floor(tenths / 36000), Math.floor(tenths / 600) % 60];
  const two = (number) => (number < 10 ? `0${number}` : `${number}`);
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two((tenths % 600) / 10)}`;
}

export function frameItems(thumbnails) {
  return thumbnails.map(({ time, url }) => {
    const image = Object.assign(element("img"), { src: url, alt: "Frame at" });
    return element("li", image, element("span", clock(time)));
  });
}

export const videoSummary = ({ frames, duration, tokens }) =>
  `${counted(frames, "frame")} over ${clock(duration)} · ${counted(tokens, "token")}`;

export const isThinned = ({ frames, frames_wanted }) => frames < frames_wanted;

/** `shown` counts the thumbnails. */
export function videoNote(cost, shown) {
  const thinned = `Thinned from ${counted(cost.frames_wanted, "frame")} to fit the context.`;
  const some = `${shown} of the ${counted(cost.frames, "frame")} are shown.`;
  return [isThinned(cost) && thinned, shown && shown < cost.frames && some].filter(Boolean).join(" ");
}
