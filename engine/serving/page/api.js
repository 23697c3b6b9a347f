// Requests to the server, and the key that they bear. Every error's message is fit to be shown.

const KEY_ITEM = "strata-compile key";
let key = "";
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // The browser forbids storage, so the key is asked for at each load.
}

export class KeyError extends Error {}

export function useKey(given) {
  if (!/^[!-~]+$/.test(given)) throw new KeyError("An API key has only ASCII characters, and no spaces.");
  key = given;
  try {
    sessionStorage.setItem(KEY_ITEM, key);
  } catch {
    // As above.
  }
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer. Check that it still runs.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(headers.Authorization ? "The server refused that API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function readFigures() {
  return (await request("page/figures", { signal: AbortSignal.timeout(30_000) })).json();
}

/** The chunks of the assistant's next turn. */
export async function* streamChat(messages, signal) {
  const body = JSON.stringify({ model: "", messages, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
