// What the lists and tables share: a panel with a count, a title line, and a command to copy.

import { swatch } from "./colours.js";
import { attributes, el } from "./dom.js";
import { number } from "./words.js";

export const MOST = 100;

export const title = ({ namespace, name }, note) =>
  el("p.line", el("b", swatch(namespace), `${namespace}/${name}`), el("span", note));

/** Returns the element that takes the items. */
export function frame(panel, total, whenEmpty, shown = MOST) {
  panel.hidden = !total && !whenEmpty;
  panel.querySelector(".count").textContent = total ? number(total) : "";
  const more = total > shown ? `And ${number(total - shown)} more: narrow them with the filters.` : "";
  panel.lastElementChild.textContent = total ? more : whenEmpty;
  return panel.querySelector("ul, tbody");
}

async function copy(button, code) {
  getSelection().selectAllChildren(code); // for Ctrl-C, should the clipboard be refused
  const copied = await navigator.clipboard?.writeText(code.textContent).then(
    () => true,
    () => false,
  );
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

export function command(text) {
  const code = el("code", text);
  const button = attributes(el("button", "Copy"), { tabindex: -1, "aria-label": `Copy ${text}` });
  button.addEventListener("click", () => copy(button, code));
  return el("p.command", code, button);
}
