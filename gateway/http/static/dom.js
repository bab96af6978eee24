// Building the page. Strings become text nodes, and nothing here parses markup.

export const $ = (id) => document.getElementById(id);

export const number = (value) => Math.round(value).toLocaleString("en");
export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clockTime = (date) => `${date.toJSON().slice(11, 19)} UTC`;

// `kind` is a tag and its classes, such as "td.number".
export function element(kind, children = [], attributes = {}) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...[children].flat());
  return made;
}

// A phone has no room for columns, and shows `label` before the cell instead.
export const cell = (label, children, classes = "") => element(`td${classes}`, children, { "data-label": label });

// Keeps the nodes that have not changed, so that a refresh takes away neither the focus nor a selection.
export function show(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const present = old[index];
    if (!present) parent.append(child);
    else if (present.isEqualNode(child)) return;
    else if (child instanceof Element && present.nodeName === child.nodeName) patch(present, child);
    else present.replaceWith(child);
  });
  for (const surplus of old.slice(children.length)) surplus.remove();
}

function patch(present, wanted) {
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
  show(present, [...wanted.childNodes]);
}
