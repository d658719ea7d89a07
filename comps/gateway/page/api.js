// The gateway's API, and the key that it may ask for.

const KEY_NAME = "vlmesh.v1.key";
const DESCRIBE_TIMEOUT_MS = 10000;

export class ApiError extends Error {
  /** Status 0 means that the gateway did not answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A browser may forbid storage; the key then lasts until a reload. */
function stored(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

let key = stored((storage) => storage.getItem(KEY_NAME)) ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  stored((storage) => storage.setItem(KEY_NAME, value));
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new ApiError("the gateway does not answer", 0);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `the server answered ${response.status}`, response.status);
}

export async function describeMesh() {
  return (await request("v1/mesh", { signal: AbortSignal.timeout(DESCRIBE_TIMEOUT_MS) })).json();
}

/** Yields the chunks of an answer. A stream that ends without [DONE] is an error. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true }, return_token_ids: true };
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("the connection broke before the answer ended", 0);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, 500);
      yield chunk;
    }
  }
}
