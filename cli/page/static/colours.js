// A colour for each namespace, which it keeps in this tab, and the legend of them.

import { byId, el, refresh } from "./dom.js";
import { stored } from "./storage.js";

const HUES = 8;
const given = new Map(stored(() => JSON.parse(sessionStorage.getItem("hues"))));

/** A new namespace gets the first of the least used colours, as the first ones differ most. */
function give(namespaces) {
  const uses = Array(HUES).fill(0);
  for (const each of namespaces) if (given.has(each)) uses[given.get(each)] += 1;
  for (const namespace of namespaces.filter((each) => !given.has(each))) {
    const least = uses.indexOf(Math.min(...uses));
    given.set(namespace, least);
    uses[least] += 1;
  }
  stored(() => sessionStorage.setItem("hues", JSON.stringify([...given])));
}

export const hue = (namespace) => `hue-${given.get(namespace) ?? "none"}`;
export const swatch = (namespace) => el(`i.swatch.${hue(namespace)}`);

export function showLegend(namespaces) {
  if (!namespaces.every((each) => given.has(each))) give(namespaces);
  const more = namespaces.length - HUES;
  const items = namespaces.slice(0, HUES).map((each) => el("li", swatch(each), each));
  refresh(byId("namespaces"), items, more > 0 && el("li", `and ${more} more`));
}
