// The figures at the top. They count what passes the filters, and what is not known is never 0.

import { wide } from "./bar.js";
import { attributes, byId, el, refresh } from "./dom.js";
import { hasProblem } from "./flags.js";
import { amount, IDLE_MINUTES, total } from "./holdings.js";
import { count, number, size, sum, tenantName } from "./words.js";

const figure = (name, value, note, meter) =>
  el("div", el("dt", name), el("dd.value", value), el("dd", note, meter));
const unknown = (note, ...names) => names.map((name) => figure(name, "unknown", note));
const meter = (part, whole) => el("span.meter.hue-none", wide(el("i.use"), part, whole));
const where = (cluster) => cluster.onlyNamespace && ` in ${cluster.onlyNamespace}`;

function cardCount(cluster, { rows, active }, cards) {
  const all = sum(cluster.nodes, (each) => each.cards.length);
  return figure(
    "Cards",
    number(cards.length),
    `${active ? `of ${number(all)}, ` : ""}on ${count(rows.length, "node")}`,
  );
}

function ofCards(cards) {
  if (!cards.length) return ["Granted", "In use"].map((name) => figure(name, "–", "no cards"));
  const limit = sum(cards, (each) => each.limitMiB);
  const granted = {
    mib: sum(cards, (each) => each.grantedMiB),
    whole: cards.every((each) => each.grantedKnown),
  };
  const measured = cards.filter((each) => each.usedMiB !== null);
  const used = sum(measured, (each) => each.usedMiB);
  const real = sum(measured, (each) => each.memoryMiB);
  const some = measured.length < cards.length ? `, on ${count(measured.length, "card")}` : "";
  return [
    figure("Granted", amount(granted), `of ${size(limit)}`, meter(granted.mib, limit)),
    measured.length
      ? figure("In use", size(used), `of ${size(real)}${some}`, meter(used, real))
      : unknown("no card reports it", "In use"),
  ];
}

function ofPods(cluster, { shares, podsKnown }, { granted, used }) {
  if (!podsKnown) return unknown("the pods cannot be read", "Granted", "In use");
  const pods = new Set(shares.map((each) => tenantName(each.tenant))).size;
  return [
    figure("Granted", size(granted), `to ${count(pods, "pod")}${where(cluster)}`),
    figure(
      "In use",
      amount(used),
      `of ${size(granted)} granted`,
      used.mib !== null && meter(used.mib, granted),
    ),
  ];
}

const idleFigure = (cluster, { podsKnown }, { idle }) =>
  podsKnown
    ? figure("Idle", amount(idle), `for ${IDLE_MINUTES} min or more${where(cluster)}`)
    : unknown("the pods cannot be read", "Idle");

function free({ active }, cards) {
  const name = "Largest free share";
  if (!cards.length) return figure(name, "–", "no cards");
  if (cards.some((each) => each.freeMiB === null)) return unknown("not every share or policy is known", name);
  const largest = cards.reduce((most, each) => Math.max(most, each.largestShareMiB), 0);
  const all = sum(cards, (each) => each.freeMiB);
  return figure(name, size(largest), `${size(all)} free ${active ? "on these cards" : "in all"}`);
}

function waitingFigure(cluster, { waiting, blocked, podsKnown }) {
  if (!podsKnown) return unknown("the pods cannot be read", "Waiting pods");
  // In a narrow window the list comes after the whole map.
  const link = attributes(el("a", number(waiting.length)), { href: "#waiting", tabindex: -1 });
  const namespaces = new Set(waiting.map((each) => each.namespace)).size;
  const note = namespaces ? `in ${count(namespaces, "namespace")}` : `none${where(cluster)}`;
  return figure("Waiting pods", waiting.length ? link : "0", [
    note,
    blocked.length > 0 && `; ${count(blocked.length, "workload")} blocked`,
  ]);
}

function problems({ rows }, cards) {
  const troubled = cards.filter(hasProblem).length + sum(rows, (each) => each.leftOut.length);
  const faults = rows.filter((each) => each.node.fault).length;
  const trouble = [troubled && count(troubled, "card"), faults && count(faults, "node")].filter(Boolean);
  return figure(
    "Problems",
    number(troubled + faults),
    trouble.length ? `on ${trouble.join(" and ")}` : "none seen",
  );
}

export function show(cluster, shown) {
  const cards = shown.rows.flatMap((each) => each.cards);
  const held = total(shown.shares);
  const ofNodes = (name, known) => (cluster.nodesKnown ? known : unknown("nodes cannot be read", name));
  refresh(
    byId("summary"),
    ofNodes("Cards", cardCount(cluster, shown, cards)),
    shown.byPod ? ofPods(cluster, shown, held) : ofCards(cards),
    idleFigure(cluster, shown, held),
    ofNodes("Largest free share", free(shown, cards)),
    waitingFigure(cluster, shown),
    ofNodes("Problems", problems(shown, cards)),
  );
}
