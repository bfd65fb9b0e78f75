// Server-sent events, as the HTML standard defines them. EventSource itself cannot POST.

/** Yields each event's data, with the time at which its last byte was read. */
export async function* readEvents(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let afterReturn = false;
  let data = [];
  try {
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const time = performance.now();
      // A CRLF may be split between two reads.
      const text = afterReturn ? read.value.replace(/^\n/, "") : read.value;
      afterReturn = text.endsWith("\r");
      const lines = (unfinished + text).split(/\r\n|\r|\n/);
      unfinished = lines.pop();
      for (const line of lines) {
        if (/^data(:|$)/.test(line)) {
          data.push(line.replace(/^data:? ?/, ""));
        } else if (line === "" && data.length) {
          yield { data: data.join("\n"), time };
          data = [];
        }
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // it rejects if the stream has already failed
  }
}
