// Calls to the HTTP API. The page makes only GETs that do not wait, so it can neither change nor make anything.

import { askForToken, token } from "./session.js";

const PATIENCE_MS = 10_000;

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

// Its message is for people. `details` is the API's error, and `passing` says that the same call may work later.
class Failure extends Error {
  constructor(message, passing, details = {}) {
    super(message);
    Object.assign(this, { passing, details });
  }
}

// Gives the body and the headers, or throws a Failure. Once `cancel` has fired it gives nothing, even if that has come.
export async function call(path, cancel = new AbortController().signal) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const signal = AbortSignal.any([cancel, AbortSignal.timeout(PATIENCE_MS)]);
  let response, body;
  try {
    response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store" });
    body = await response.json();
  } catch {
    throw new Failure(signal.aborted ? "no answer came in time" : `${location.host} does not answer`, true);
  }
  cancel.throwIfAborted();
  if (response.ok) return { body, headers: response.headers };
  if (response.status === 401) {
    askForToken();
    await new Promise(() => {}); // until the page is loaded again
  }
  throw new Failure(body.error?.message ?? `the answer was ${response.status}`, response.status >= 500, body.error);
}

export const get = async (path) => (await call(path)).body;
