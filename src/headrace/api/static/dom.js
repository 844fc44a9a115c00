// Helpers for the DOM. Every string that passes through them becomes text, and never HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Sets a node's text, and hides the node if there is none. */
export function showText(node, text) {
  node.hidden = !text;
  if (node.textContent !== text) node.textContent = text;
}

/** Replaces only the children that differ, so that a selection in the others survives. */
export function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (index >= old.length) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  for (const node of old.slice(children.length)) node.remove();
}

export async function copyText(button, text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers offer the clipboard API only over HTTPS and on localhost, and this page is often opened over a LAN.
    const field = element("textarea", { value: text, className: "visually-hidden" });
    button.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
