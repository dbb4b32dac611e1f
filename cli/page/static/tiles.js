// What a node's heading and a card's tile show.

import { bar } from "./bar.js";
import { attributes, el, fill } from "./dom.js";
import { wanted } from "./filters.js";
import { flags, takesPods } from "./flags.js";
import { count, shortModel, size, sum } from "./words.js";

export const badge = ({ tone, label }) => el(`span.badge.${tone}`, label);
const atLeast = (card, value, text) => (card.grantedKnown ? text : value ? `≥ ${text}` : "?");
export const granted = (card) => atLeast(card, card.grantedMiB, size(card.grantedMiB));
export const grantedCore = (card) => atLeast(card, card.grantedCore, `${card.grantedCore}%`);

export function heading(node) {
  const memory = sum(node.cards, (each) => each.memoryMiB);
  const about = node.cards.length ? `${count(node.cards.length, "card")} · ${size(memory)}` : "no cards";
  return [el("h3", node.name), el("p", about)];
}

export const fault = (node) =>
  node.fault && el("p.fault", badge({ tone: "bad", label: "takes no GPU pod" }), " ", node.fault);

export function drawCard(tile, node, card) {
  const notable = flags(card);
  const measured = card.usedMiB ? `${size(card.usedMiB)} in use` : "none in use";
  const use = card.usedMiB === null ? "use unknown" : measured;
  const free =
    takesPods(node, card) && card.freeMiB !== null && (card.freeMiB ? `${size(card.freeMiB)} free` : "full");
  const compute = `compute ${grantedCore(card)} granted`;
  const busy = card.usedCore === null ? "? busy" : `${card.usedCore}% busy`;
  const spoken = [
    `${node.name} card ${card.index}`,
    card.model,
    `${granted(card)} of ${size(card.limitMiB)} granted`,
    use,
    compute,
    busy,
    count(card.tenants.length, "tenant"),
    ...notable.map((each) => each.label),
  ];
  tile.className = takesPods(node, card) ? "card" : "card closed";
  fill(
    attributes(tile, { "aria-label": spoken.join(", ") }),
    el(
      "span.head",
      el("span.index", `${card.index}`),
      el("b.model", shortModel(card.model)),
      el("span.amount", el("b", granted(card)), ` / ${size(card.limitMiB)}`),
    ),
    bar(card, wanted),
    el("span.foot", el("span.using", use), notable.map(badge), !notable.length && free && el("span", free)),
    el("span.foot.compute", el("span.using", compute), el("span", busy)),
  );
}

export function drawLeftOut(tile, node, card) {
  tile.className = "card closed";
  fill(
    attributes(tile, { "aria-label": `${node.name}, ${card.model}, left out: ${card.reason}` }),
    el("span.head", el("b.model", shortModel(card.model)), badge({ tone: "warn", label: "left out" })),
    el("span.why", card.reason),
  );
}
