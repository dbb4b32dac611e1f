// A colour for each namespace, which it keeps while the page is open, and the legend of them.

import { byId, el, refresh } from "./dom.js";

const HUES = 8;
const given = new Map();

export function hue(namespace) {
  if (!namespace) return "hue-none";
  if (!given.has(namespace)) given.set(namespace, `hue-${given.size % HUES}`);
  return given.get(namespace);
}

export const swatch = (namespace) => el(`i.swatch.${hue(namespace)}`);

export function showLegend(namespaces) {
  namespaces.forEach(hue);
  const more = namespaces.length - HUES;
  const items = namespaces.slice(0, HUES).map((each) => el("li", swatch(each), each));
  refresh(byId("namespaces"), items, more > 0 && el("li", `and ${more} more`));
}
