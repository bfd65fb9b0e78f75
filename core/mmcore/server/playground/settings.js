// The settings panel, and the request fields that it stands for.

import { byId } from "./dom.js";

const EXAMPLE_SCHEMA = {
  type: "object",
  properties: {
    caption: { type: "string", maxLength: 200 },
    objects: { type: "array", items: { type: "string", maxLength: 30 }, maxItems: 5 },
    has_people: { type: "boolean" },
  },
  required: ["caption", "objects", "has_people"],
  additionalProperties: false,
};

/** Carries the control to correct. */
export class BadSetting extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }

  reveal() {
    openPanel(true);
    this.control.focus();
  }
}

export function setUpSettings({ onImageChange }) {
  byId("image-settings").addEventListener("change", onImageChange);
  byId("schema").addEventListener("input", showSchemaState);
  byId("example-schema").addEventListener("click", () => {
    byId("schema").value = JSON.stringify(EXAMPLE_SCHEMA, null, 2);
    byId("schema").focus();
    showSchemaState();
  });
  byId("toggle-settings").addEventListener("click", () => {
    const open = !document.body.classList.contains("settings-open");
    openPanel(open);
    if (open) byId("settings").focus();
  });
  showSchemaState();
}

/** It matters on a narrow screen only; a wide one always shows the panel. */
export function openPanel(open) {
  document.body.classList.toggle("settings-open", open);
  byId("toggle-settings").setAttribute("aria-expanded", open);
}

export const lowDetail = () => byId("low-detail").checked;

export const imageFields = () => numberField("max_image_tokens");

export function answerFields() {
  const schema = readSchema();
  const response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
  return {
    ...numberField("temperature"),
    ...numberField("max_tokens"),
    ...(schema && { response_format }),
  };
}

export function systemMessages() {
  const content = byId("system").value;
  return content.trim() ? [{ role: "system", content }] : [];
}

/** The control's id is the field's name. An empty control leaves the server's default. */
function numberField(name) {
  const input = byId(name);
  if (!input.validity.valid) {
    throw new BadSetting(input, `${input.labels[0].textContent}: ${input.validationMessage}`);
  }
  return input.value === "" ? {} : { [name]: input.valueAsNumber };
}

function readSchema() {
  const editor = byId("schema");
  if (!editor.value.trim()) return null;
  let schema;
  try {
    schema = JSON.parse(editor.value);
  } catch (error) {
    throw new BadSetting(editor, `The schema is not valid JSON: ${error.message}`);
  }
  if (typeof schema !== "object" || schema === null || Array.isArray(schema)) {
    throw new BadSetting(editor, 'The schema must be a JSON object, such as {"type": "string"}.');
  }
  return schema;
}

function showSchemaState() {
  let state;
  let failed = false;
  try {
    state = readSchema() ? "Answers will be JSON that fits this schema." : "Leave it empty for plain text.";
  } catch (error) {
    state = error.message;
    failed = true;
  }
  byId("schema-state").textContent = state;
  byId("schema-state").classList.toggle("failed", failed);
  byId("schema").setAttribute("aria-invalid", failed);
  byId("example-schema").hidden = byId("schema").value.trim() !== ""; // it never overwrites
}
