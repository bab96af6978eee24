// The token. Each change of it loads the page afresh, so nothing that one token saw is left for the next.

import { $ } from "./dom.js";

const TOKEN = "quorumlog-token";
const REFUSED = "quorumlog-refused";

export const token = sessionStorage.getItem(TOKEN);

// For a 401.
export function askForToken() {
  if (token) {
    sessionStorage.setItem(REFUSED, "yes");
    forgetToken();
  } else if ($("login").hidden) {
    $("refusal").textContent = sessionStorage.getItem(REFUSED) ? "The cluster does not know that token." : "";
    sessionStorage.removeItem(REFUSED);
    $("login").hidden = false;
    $("token").focus();
  }
}

function forgetToken() {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, $("token").value.trim());
  location.reload();
};
$("sign-out").hidden = !token;
$("sign-out").onclick = () => {
  history.replaceState(null, "", location.pathname);
  forgetToken();
};
// Back may bring a page out of the browser's cache as it was before the token changed.
onpageshow = () => {
  if (token !== sessionStorage.getItem(TOKEN)) location.reload();
};
