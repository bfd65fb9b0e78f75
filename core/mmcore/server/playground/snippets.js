// A chat request as a shell command or a Python program.

const KEY_VARIABLE = "MMCORE_API_KEY"; // the key itself never goes into code
const NOT_IN_OPENAI_CLIENT = ["max_image_tokens", "mm_processor_kwargs", "skip_special_tokens"];
const PYTHON_WORDS = new Map([[true, "True"], [false, "False"], [null, "None"]]);

/** JSON, also escaping the characters that a terminal or an editor would act on. */
function json(value) {
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(/[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, escaped);
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A quoted here-document expands nothing, and has no size limit as an argument does. */
export function curl(request, { baseUrl, needsKey }) {
  return [
    `curl -sS --no-buffer ${shellWord(`${baseUrl}/chat/completions`)} \\`,
    "  -H 'Content-Type: application/json' \\",
    ...(needsKey ? [`  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  --data-binary @- <<'JSON'",
    json(request),
    "JSON",
    "",
  ].join("\n");
}

export function python(request, { baseUrl, needsKey }) {
  const fields = Object.entries({ ...request, model: request.model ?? "" });
  const extra = fields.filter(([name]) => NOT_IN_OPENAI_CLIENT.includes(name));
  const named = fields.filter((field) => !extra.includes(field));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  const key = needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${json(baseUrl)}, api_key=${key})`,
    "stream = client.chat.completions.create(",
    ...named.map(([name, value]) => `    ${name}=${pythonLiteral(value, "    ")},`),
    ")",
    "for chunk in stream:",
    '    print(chunk.choices[0].delta.content or "", end="", flush=True)',
    "print()",
    "",
  ].join("\n");
}

function pythonLiteral(value, indent) {
  if (PYTHON_WORDS.has(value)) return PYTHON_WORDS.get(value);
  if (typeof value !== "object") return json(value); // JSON's strings and numbers are Python's too
  const inner = `${indent}    `;
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(
    ([key, item]) => (isList ? "" : `${json(key)}: `) + pythonLiteral(item, inner),
  );
  const isFlat = Object.values(value).every((item) => typeof item !== "object");
  const body = isFlat ? items.join(", ") : `\n${inner}${items.join(`,\n${inner}`)},\n${indent}`;
  return isList ? `[${body}]` : `{${body}}`;
}
