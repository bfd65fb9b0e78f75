// The dialog that shows a request as code, to copy or download.

import { server, urlOf } from "./api.js";
import { copyText } from "./clipboard.js";
import { byId, element } from "./dom.js";
import { curl, python } from "./snippets.js";

const LANGUAGES = {
  curl: { write: curl, file: "request.sh" },
  python: { write: python, file: "request.py" },
};
const FILE_DATA = /(;base64,[\w+/]{24})[\w+/=]{24}[^"]*/g;

let shown;

const language = () => LANGUAGES[byId("languages").querySelector(":checked").value];
const code = () => language().write(shown, { baseUrl: urlOf("v1"), needsKey: server.key !== "" });

export function showCode(request) {
  shown = request;
  render();
  byId("code").showModal();
}

export function setUpCodeDialog() {
  byId("languages").addEventListener("change", render);
  byId("copy-code").addEventListener("click", async () => {
    const copied = await copyText(code());
    byId("code-state").textContent = copied ? "Copied." : "The browser refused to copy. Download it.";
  });
  byId("download-code").addEventListener("click", () => {
    const link = element("a");
    link.href = URL.createObjectURL(new Blob([code()], { type: "application/octet-stream" }));
    link.download = language().file;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href));
  });
}

function render() {
  const whole = code();
  const short = whole.replace(FILE_DATA, "$1…");
  byId("snippet").textContent = short;
  byId("code-state").textContent =
    short === whole ? "" : "Files are shortened here. Copy and Download include them whole.";
}
