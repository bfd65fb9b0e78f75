// The settings panel, and the request fields that it stands for.

import { checkFormat, isRefusal, server } from "./api.js";
import { takesVideo } from "./connection.js";
import { byId } from "./dom.js";
import { readSchema } from "./schema.js";
import { reworded } from "./wording.js";

const TYPING_PAUSE_MILLISECONDS = 300;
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

let schemaEdits = 0;

export function setUpSettings({ onImageChange }) {
  for (const id of ["image-settings", "video-settings", "max_tokens"]) {
    byId(id).addEventListener("change", onImageChange);
  }
  byId("schema").addEventListener("input", showSchemaState);
  server.addEventListener("ready", showSchemaState);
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

const controls = () => [...byId("settings").querySelectorAll("input, textarea")];
const stateOf = (control) => (["radio", "checkbox"].includes(control.type) ? "checked" : "value");

export const savedSettings = () =>
  Object.fromEntries(controls().map((control) => [control.id, control[stateOf(control)]]));

export function restoreSettings(saved) {
  for (const control of controls()) {
    if (control.id in saved) control[stateOf(control)] = saved[control.id];
  }
}

/** This and `readSettings` throw a BadSetting. */
export function readImageSettings() {
  const hasVideo = takesVideo(); // otherwise its controls are hidden
  return {
    lowDetail: byId("low-detail").checked,
    fields: numberField("max_image_tokens"),
    rates: hasVideo ? { ...numberField("fps"), ...numberField("num_frames") } : {},
    maxTokens: hasVideo ? numberField("max_tokens").max_tokens : undefined, // frames leave room for it
  };
}

export function readSettings() {
  const { schema } = enteredSchema();
  const fields = {
    ...numberField("temperature"),
    ...numberField("max_tokens"),
    ...(schema && { response_format: responseFormat(schema) }),
    ...(byId("special-tokens").checked && { skip_special_tokens: false }),
  };
  return { system: byId("system").value, fields, images: readImageSettings() };
}

/** The control's id is the field's name. An empty control leaves the server's default. */
function numberField(name) {
  const input = byId(name);
  if (!input.validity.valid) {
    throw new BadSetting(input, `${input.labels[0].textContent}: ${input.validationMessage}`);
  }
  return input.value === "" ? {} : { [name]: input.valueAsNumber };
}

const responseFormat = (schema) => ({ type: "json_schema", json_schema: { name: "answer", schema } });

function enteredSchema() {
  const editor = byId("schema");
  try {
    return editor.value.trim() ? readSchema(editor.value) : {};
  } catch (error) {
    throw new BadSetting(editor, error.message);
  }
}

/** It promises nothing until the server has compiled the schema. */
async function showSchemaState() {
  const edit = ++schemaEdits;
  const show = (state, failed = false) => {
    if (edit !== schemaEdits) return;
    byId("schema-state").textContent = state;
    byId("schema-state").classList.toggle("failed", failed);
    byId("schema").setAttribute("aria-invalid", failed);
  };
  byId("example-schema").hidden = byId("schema").value.trim() !== ""; // it never overwrites
  try {
    const { schema, effect } = enteredSchema();
    if (!schema) return show("Leave it empty for plain text.");
    show("Checking…");
    await new Promise((resolve) => setTimeout(resolve, TYPING_PAUSE_MILLISECONDS));
    if (edit === schemaEdits) await checkFormat(responseFormat(schema));
    show(effect);
  } catch (error) {
    const isWrong = error instanceof BadSetting || isRefusal(error);
    show(isWrong ? reworded(error.message) : `Not checked. ${error.message}`, isWrong);
  }
}
