// Asks the daemon. The key goes only in a header of our own requests, so no other page can ride on it.

const STORED = "bellglass key";

/** The error when the daemon has refused a request. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function hasKey() {
  return sessionStorage.getItem(STORED) !== null;
}

/** @param {string | null} key */
export function keepKey(key) {
  if (key === null) sessionStorage.removeItem(STORED);
  else sessionStorage.setItem(STORED, key);
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function ask(path, signal) {
  // A header cannot hold just any character, and a true key is left as it is.
  const headers = { "X-API-Key": encodeURIComponent(sessionStorage.getItem(STORED) ?? "") };
  const response = await fetch(`/ui/${path}`, { headers, signal, credentials: "omit", redirect: "error" });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).message);
  return response;
}

/**
 * Yields each line of a stream, as JSON. A refusal may come as its last.
 * @param {Response} response
 */
export async function* messages(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop() ?? "";
    for (const message of lines.map((line) => JSON.parse(line))) {
      if (message.code) throw new Refusal(message.code, message.message);
      yield message;
    }
  }
}

/** @param {number} milliseconds */
export function delay(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
