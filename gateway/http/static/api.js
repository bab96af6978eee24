// Calls to the HTTP API, and the token that it may ask for.

import { $ } from "./dom.js";

const TOKEN = "quorumlog-token";
const PATIENCE_MS = 10_000;

let signingIn = null;

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

// Rejects with an Error whose message is for people. A refused token is asked for again, and the call goes on.
export async function get(path) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    let response, body;
    try {
      response = await fetch(`v1/${path}`, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
      body = await response.json();
    } catch (error) {
      throw new Error(error.name === "TimeoutError" ? "no answer came in time" : `${location.host} does not answer`);
    }
    if (response.ok) return body;
    if (response.status !== 401) throw new Error(body.error.message);
    if (token === sessionStorage.getItem(TOKEN)) await (signingIn ??= signIn(token !== null));
  }
}

async function signIn(refused) {
  $("refusal").textContent = refused ? "The cluster does not know that token." : "";
  $("login").hidden = false;
  $("token").focus();
  await new Promise((done) => {
    $("login").onsubmit = (event) => {
      event.preventDefault();
      done();
    };
  });
  sessionStorage.setItem(TOKEN, $("token").value.trim());
  $("login").reset();
  $("login").hidden = true;
  signingIn = null;
}
