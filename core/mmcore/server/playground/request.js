// The chat request that asks a question after earlier turns.

/** Settings that an older page saved have no `rates`. */
export const videoFields = ({ rates = {} }) =>
  Object.keys(rates).length ? { mm_processor_kwargs: rates } : {};

/**
 * A question is its text and its files' cards. `settings` are the panel's, with the `model` that
 * is served and whether it `takesImages` and `takesVideo`. Also returns the `cards` of the files
 * that the request holds.
 */
export function chatRequest(turns, question, settings) {
  const { model, system, fields, images } = settings;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  const sent = [];
  const ask = ({ text, cards }, isWanted) => {
    const own = cards.filter(isWanted);
    if (!own.length) {
      return { role: "user", content: text || cards.map((card) => card.file.name).join("\n") };
    }
    sent.push(...own);
    const parts = own.map((card) => card.file.part(images.lowDetail));
    return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
  };
  // A conversation may go on after a restart with a model that refuses images or videos.
  const isTaken = ({ file }) => (file.isVideo ? settings.takesVideo : settings.takesImages);
  for (const turn of turns) {
    messages.push(ask(turn.question, isTaken), { role: "assistant", content: turn.answer });
  }
  messages.push(ask(question, () => true));
  const rates = sent.some((card) => card.file.isVideo) && videoFields(images);
  return { request: { model, messages, ...fields, ...images.fields, ...rates, stream: true }, cards: sent };
}
