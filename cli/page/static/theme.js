// Light or dark: as the system has it, until the button chooses the other.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const ofSystem = () => (system.matches ? "dark" : "light");
let chosen = null;

const other = () => ((chosen ?? ofSystem()) === "dark" ? "light" : "dark");

function show() {
  document.documentElement.dataset.theme = chosen ?? "";
  byId("theme").textContent = other() === "dark" ? "Dark theme" : "Light theme";
}

export function watch() {
  chosen = stored(() => localStorage.getItem("theme"));
  system.addEventListener("change", show);
  byId("theme").addEventListener("click", () => {
    chosen = other() === ofSystem() ? null : other();
    stored(() => (chosen ? localStorage.setItem("theme", chosen) : localStorage.removeItem("theme")));
    show();
  });
  show();
}
