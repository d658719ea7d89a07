// The fields under Options, and the request that a conversation makes with them.

import { byId, setText } from "./dom.js";
import { partOf } from "./files.js";

const FIELDS = ["adapter", "system", "schema", "temperature", "max-tokens", "thinking", "detail", "pages"];

export function showOptions(shown) {
  byId("options").hidden = !shown;
  byId("show-options").setAttribute("aria-expanded", shown);
}

export const readOptions = () => Object.fromEntries(FIELDS.map((id) => [id, byId(id).value.trim()]));

/** The chosen one stays even if the mesh loses it, so that the model itself never answers in its place. */
function offerAdapters(names) {
  const select = byId("adapter");
  const [model, ...listed] = select.options;
  const chosen = select.value;
  const wanted = [...new Set([...names, chosen])].filter(Boolean).sort();
  if (wanted.join("\n") === listed.map(({ value }) => value).join("\n")) return;
  select.replaceChildren(model, ...wanted.map((name) => new Option(name, name)));
  select.value = chosen;
  select.hidden = !wanted.length;
  byId("model").hidden = !select.hidden;
}

export function showModels({ model, adapters }) {
  setText(byId("adapter").options[0], model);
  offerAdapters(adapters.map(({ name }) => name));
}

export function setOptions(options) {
  offerAdapters([options.adapter]);
  for (const id of FIELDS) byId(id).value = options[id] ?? byId(id).value;
  checkSchema();
}

/** Whether it is a schema that can be served, only the gateway knows. */
export function checkSchema() {
  let problem = "";
  try {
    const schema = JSON.parse(readOptions().schema || "{}");
    if (schema?.constructor !== Object) problem = "The schema must be a JSON object.";
  } catch (error) {
    problem = `The schema is not JSON: ${error.message}`;
  }
  byId("schema").setCustomValidity(problem);
}

/** Asks the last turn's question, with that turn's options. */
export function requestBody(turns) {
  const { adapter, system, schema, temperature, thinking, "max-tokens": maxTokens } = turns.at(-1).options;
  const number = (text) => (text === "" ? undefined : Number(text));
  const messages = turns.flatMap(({ text, files, reply }) => [
    { role: "user", content: files.length ? [...files.map(partOf), { type: "text", text }] : text },
    { role: "assistant", content: reply.text },
  ]);
  return {
    model: adapter || undefined,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages.slice(0, -1)],
    temperature: number(temperature),
    max_tokens: number(maxTokens),
    reasoning_effort: thinking || undefined,
    response_format: schema ? { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(schema) } } : undefined,
  };
}

/** The server knows a file only by its place in the messages. */
export function nameFiles(message, turns) {
  const place = /messages\[(\d+)\]\.content\[(\d+)\]\.(image_url|video_url|file)(\.url|\.file_data)?/g;
  const first = turns.at(-1).options.system ? 1 : 0;
  return message.replace(place, (whole, index, part) => turns[(index - first) / 2]?.files[part]?.name ?? whole);
}
