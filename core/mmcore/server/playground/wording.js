// The server's errors name the API's fields and count images and videos.
// The page has labels and file names.

const PHRASES = new Map([
  ["max_image_tokens", "“Max tokens per image”"],
  ["max_tokens", "“Max answer tokens”"],
  ["num_frames", "“Number of frames”"],
  ["fps must", "“Frames per second” must"],
  ["temperature", "“Temperature”"],
  ["response_format", "The schema"],
  ["messages has", "The conversation has"],
  ["the prompt is", "the conversation is"],
  ["The request has", "The conversation has"],
  ["The body is", "The conversation is"],
  ["set detail to 'low'", "choose “Low detail”"],
  ["Send text in a text part, and files as", "Paste text into the message, and add files as"],
]);
// What is in quotes is the user's own, such as a file's name.
const QUOTED = /(?<!\w)(?:'[^']*'|"[^"]*")/.source;
const NAMES = new RegExp(`${QUOTED}|(?<![\\w-])(?:(Image|[Vv]ideo) (\\d+)\\b|${[...PHRASES.keys()].join("|")})`, "g");

/** `files` are those of the request, in its order. */
export function reworded(message, files = []) {
  const videos = files.filter((file) => file.isVideo).map(({ name }) => `The file '${name}'`);
  const images = files.filter((file) => !file.isVideo).flatMap(({ name, description, hasPages }) =>
    Array.from({ length: description?.pages ?? 1 }, (_, index) =>
      hasPages ? `Page ${index + 1} of the file '${name}'` : `The file '${name}'`,
    ),
  );
  const names = { Image: images, Video: videos, video: videos.map((name) => name.replace("The", "the")) };
  return message.replace(NAMES, (found, kind, number) => names[kind]?.[number - 1] ?? PHRASES.get(found) ?? found);
}
