// Light or dark: as the system has it, until the button chooses the other.

import { byId } from "./dom.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const ofSystem = () => (system.matches ? "dark" : "light");
let chosen = null;

const other = () => ((chosen ?? ofSystem()) === "dark" ? "light" : "dark");

function show() {
  document.documentElement.dataset.theme = chosen ?? "";
  byId("theme").textContent = other() === "dark" ? "Dark theme" : "Light theme";
}

function stored(action) {
  try {
    return action(localStorage);
  } catch {
    return null; // storage is blocked, so the choice lasts until a reload
  }
}

export function watch() {
  chosen = stored((storage) => storage.getItem("theme"));
  system.addEventListener("change", show);
  byId("theme").addEventListener("click", () => {
    chosen = other() === ofSystem() ? null : other();
    stored((storage) => (chosen ? storage.setItem("theme", chosen) : storage.removeItem("theme")));
    show();
  });
  show();
}
