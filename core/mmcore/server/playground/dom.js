// Helpers for the page's elements. Text reaches them as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Tells a screen reader. */
export function announce(text) {
  byId("announcer").textContent = text;
}

export function showError(text) {
  byId("error").textContent = text;
}
