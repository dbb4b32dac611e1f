// What the URL holds: the filters, the open card and the open pod. Back and Forward step through it.

const NAMES = ["q", "namespace", "model", "problems", "card", "why"];
const GRADUAL = ["q", "card"]; // a run of keystrokes is one step
const watchers = [];
let lastChanged = "";

export const chosen = {};

function read() {
  const query = new URLSearchParams(location.search);
  const changed = NAMES.filter((name) => chosen[name] !== (query.get(name) ?? ""));
  for (const name of changed) chosen[name] = query.get(name) ?? "";
  for (const { names, onChange } of watchers) if (names.some((name) => changed.includes(name))) onChange();
}

export function link(values) {
  const query = new URLSearchParams(Object.entries({ ...chosen, ...values }).filter(([, value]) => value));
  return query.size ? `?${query}` : location.pathname;
}

export function go(values) {
  const changed = NAMES.filter((name) => name in values && values[name] !== chosen[name]).join();
  if (!changed) return;
  const sameStep = changed === lastChanged && GRADUAL.includes(changed) && chosen[changed] && values[changed];
  history[sameStep ? "replaceState" : "pushState"](null, "", link(values));
  lastChanged = changed;
  read();
}

export const watch = (names, onChange) => watchers.push({ names, onChange });

addEventListener("popstate", () => {
  lastChanged = "";
  read();
});
read();
