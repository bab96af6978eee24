// What the user has chosen to look at. It lives in the URL's fragment, so a reload, a link and Back all keep it.

export const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// An empty value takes its name out. With `remember`, Back returns to the view before.
export function changeView(changes, { remember = false } = {}) {
  const kept = Object.entries({ ...view(), ...changes }).filter(([, value]) => value !== "");
  const hash = kept.length ? `#${new URLSearchParams(kept)}` : "";
  if (hash !== location.hash) history[remember ? "pushState" : "replaceState"](null, "", hash || location.pathname);
}

// Calls `restore` now, and whenever Back or the address bar has changed the view.
export function onView(restore) {
  addEventListener("hashchange", restore);
  restore();
}
