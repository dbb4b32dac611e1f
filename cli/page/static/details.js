// All that is known of the chosen card and its tenants.

import * as address from "./address.js";
import { strip, tenantKey, usage } from "./bar.js";
import { hue, swatch } from "./colours.js";
import { byId, el, refresh } from "./dom.js";
import { flags } from "./flags.js";
import { isIdle } from "./holdings.js";
import * as map from "./map.js";
import { badge, fault, granted, grantedCore } from "./tiles.js";
import { age, size, tenantName } from "./words.js";

const panel = byId("details");
let revealed = ""; // the card that the map was last scrolled to
let picked = ""; // the tenant whose slice was clicked

const facts = (pairs) =>
  el(
    "dl.facts",
    pairs.map(([name, value]) => value && [el("dt", name), el("dd", value)]),
  );
const flagLine = (flag) => el("p.flag", badge(flag), " ", flag.meaning);

function tenantItem(node, tenant, stray) {
  const [phase, policy] = node.pods[tenantName(tenant)] ?? [];
  const notes = [
    tenant.container && `${tenant.init ? "init container" : "container"} ${tenant.container}`,
    tenant.attachment && `${tenant.attachment} (${tenant.holders.join(", ")})`,
    tenant.grantedCore && `${tenant.grantedCore}% compute granted`,
    tenant.usedCore !== null && `${tenant.usedCore}% compute in use`,
    isIdle(tenant) && `idle for ${age(new Date(tenant.idleSince * 1000).toISOString())}`,
    policy && `policy ${policy}`,
    phase !== "Running" && phase,
  ];
  return el(
    `li.tenant${tenantKey(tenant) === picked ? ".picked" : ""}`,
    el("p.line", el("b", swatch(tenant.namespace), tenantName(tenant)), el("span", usage(tenant))),
    !stray && el(`span.meter.${hue(tenant.namespace)}${tenant.over ? ".over" : ""}`, strip(tenant)),
    el(
      "p.note",
      tenant.over && [badge({ tone: "bad", label: "▲ over its share" }), " "],
      stray && [badge({ tone: "warn", label: "stray" }), " "],
      notes.filter(Boolean).join(" · "),
    ),
  );
}

function free({ freeMiB, largestShareMiB }) {
  if (freeMiB === null) return "unknown";
  return size(freeMiB) + (largestShareMiB < freeMiB ? `, at most ${size(largestShareMiB)} in one share` : "");
}

function ofCard(node, card) {
  const used = (value, text) => `, ${value === null ? "use unknown" : `${text} in use`}`;
  const tenants = [
    ...card.tenants.map((each) => tenantItem(node, each, false)),
    ...card.strays.map((each) => tenantItem(node, each, true)),
  ];
  return [
    el("h2", `${node.name} · card ${card.index}`),
    facts([
      ["Model", `${card.model}, ${size(card.memoryMiB)}`],
      [
        "Memory",
        `${granted(card)} of ${size(card.limitMiB)} granted${used(card.usedMiB, size(card.usedMiB))}`,
      ],
      [
        "Compute",
        `${grantedCore(card)} of ${card.limitCore}% granted${used(card.usedCore, `${card.usedCore}%`)}`,
      ],
      ["Free", free(card)],
      ["Enforcement", card.level],
      ["Address", node.address],
      ["UUID", el("code", card.uuid)],
    ]),
    fault(node),
    flags(card).map(flagLine),
    tenants.length ? el("ul", tenants) : card.grantedKnown && el("p.note", "Nobody has a share of it."),
  ];
}

const ofLeftOut = (node, card) => [
  el("h2", node.name),
  facts([
    ["Model", card.model],
    ["UUID", el("code", card.uuid)],
  ]),
  flagLine({ tone: "warn", label: "left out", meaning: card.reason }),
];

/** The card that the URL names, if it passes the filters. */
function chosen() {
  const [, name, uuid] = address.chosen.card.match(/^([^/]+)\/(.+)$/) ?? [];
  const box = map.find(name);
  const card = box && map.cardsOf(box).find((each) => each.uuid === uuid);
  return { box, card };
}

export function show() {
  const { box, card } = chosen();
  panel.hidden = !card;
  byId("map").classList.toggle("inspecting", !panel.hidden);
  if (card) {
    map.moveTo(box, card.uuid);
    if (revealed !== address.chosen.card) map.currentTile().scrollIntoView({ block: "center" });
    refresh(byId("facts"), (box.row.leftOut.includes(card) ? ofLeftOut : ofCard)(box.row.node, card));
  }
  revealed = card ? address.chosen.card : "";
}

/** Opens the card that the map is at, which is in view already. */
export function open(tenant = "") {
  const { box, uuid } = map.position();
  picked = tenant;
  revealed = `${box.row.node.name}/${uuid}`;
  address.go({ card: revealed });
  show();
  panel.parentElement.scrollTop = 0;
}

function choose({ target }) {
  const tile = target.closest(".card");
  if (!tile) return;
  map.moveToTile(tile);
  open(target.closest(".slice")?.dataset.tenant);
}

function close() {
  if (panel.contains(document.activeElement)) map.currentTile()?.focus();
  address.go({ card: "" });
}

export function watch() {
  address.watch(["card"], show);
  // A focus that comes from nowhere was put back after an update, and must add no step to the history.
  byId("map").addEventListener("focusin", (event) => event.relatedTarget && choose(event));
  byId("map").addEventListener("click", (event) => {
    choose(event);
    if (!event.detail) panel.focus({ preventScroll: true }); // by Enter or Space
  });
  byId("close").addEventListener("click", close);
  document.addEventListener("keydown", (event) => event.key === "Escape" && close());
}
