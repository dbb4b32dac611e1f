// The figures at the top. They count what passes the filters.

import { wide } from "./bar.js";
import { attributes, byId, el, refresh } from "./dom.js";
import { hasProblem, takesPods } from "./flags.js";
import { count, number, size, sum } from "./words.js";

const figure = (name, value, note, meter) =>
  el("div", el("dt", name), el("dd.value", value), el("dd", note, meter));
const meter = (part, whole) => el("span.meter.hue-none", wide(el("i.use"), part, whole));

function memory(rows, cards) {
  if (!cards.length)
    return ["Granted", "In use", "Largest free share"].map((name) => figure(name, "–", "no cards"));
  const limit = sum(cards, (each) => each.limitMiB);
  const granted = sum(cards, (each) => each.grantedMiB);
  const known = cards.every((each) => each.grantedKnown);
  const measured = cards.filter((each) => each.usedMiB !== null);
  const used = sum(measured, (each) => each.usedMiB);
  const real = sum(measured, (each) => each.memoryMiB);
  const free = rows
    .flatMap(({ node, cards }) => cards.filter((card) => takesPods(node, card)))
    .map((card) => Math.max(0, card.limitMiB - card.grantedMiB));
  const largest = free.reduce((most, each) => Math.max(most, each), 0);
  const where = measured.length < cards.length ? `, on ${count(measured.length, "card")}` : "";
  return [
    figure("Granted", `${known ? "" : "≥ "}${size(granted)}`, `of ${size(limit)}`, meter(granted, limit)),
    measured.length
      ? figure("In use", size(used), `of ${size(real)}${where}`, meter(used, real))
      : figure("In use", "unknown", "no card reports it"),
    known && cards.every((each) => each.limitKnown)
      ? figure("Largest free share", size(largest), `${size(sum(free, (each) => each))} free in all`)
      : figure("Largest free share", "unknown", "not every share or policy is known"),
  ];
}

export function show(cluster, { rows, waiting, active }) {
  const cards = rows.flatMap((each) => each.cards);
  const all = sum(cluster.nodes, (each) => each.cards.length);
  const troubled = cards.filter(hasProblem).length + sum(rows, (each) => each.leftOut.length);
  const faults = rows.filter((each) => each.node.fault).length;
  const trouble = [troubled && count(troubled, "card"), faults && count(faults, "node")].filter(Boolean);
  // In a narrow window the list comes after the whole map.
  const link = attributes(el("a", number(waiting.length)), { href: "#waiting", tabindex: -1 });
  const namespaces = new Set(waiting.map((each) => each.namespace)).size;
  refresh(
    byId("summary"),
    figure(
      "Cards",
      number(cards.length),
      `${active ? `of ${number(all)}, ` : ""}on ${count(rows.length, "node")}`,
    ),
    memory(rows, cards),
    figure(
      "Waiting pods",
      waiting.length ? link : "0",
      namespaces ? `in ${count(namespaces, "namespace")}` : "none",
    ),
    figure(
      "Problems",
      number(troubled + faults),
      trouble.length ? `on ${trouble.join(" and ")}` : "none seen",
    ),
  );
}
