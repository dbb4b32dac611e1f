// All that is known of the chosen card and its tenants.

import { strip, tenantKey, usage } from "./bar.js";
import { hue, swatch } from "./colours.js";
import { byId, el, refresh } from "./dom.js";
import { flags } from "./flags.js";
import * as map from "./map.js";
import { badge, fault, granted } from "./tiles.js";
import { size, tenantName } from "./words.js";

const panel = byId("details");
let open = false;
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
        `${card.grantedCore}% of ${card.limitCore}% granted${used(card.usedCore, `${card.usedCore}%`)}`,
      ],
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

export function show() {
  const { box, uuid } = map.position() ?? {};
  panel.hidden = !(open && box);
  byId("map").classList.toggle("inspecting", !panel.hidden);
  if (panel.hidden) return;
  const card = map.cardsOf(box).find((each) => each.uuid === uuid);
  refresh(byId("facts"), (box.row.leftOut.includes(card) ? ofLeftOut : ofCard)(box.row.node, card));
}

function choose({ target }) {
  const tile = target.closest(".card");
  if (!tile) return;
  map.moveToTile(tile);
  open = true;
  picked = target.closest(".slice")?.dataset.tenant ?? "";
  show();
  panel.parentElement.scrollTop = 0;
}

function close() {
  if (panel.contains(document.activeElement)) map.currentTile()?.focus();
  open = false;
  show();
}

export function watch() {
  byId("map").addEventListener("focusin", choose);
  byId("map").addEventListener("click", (event) => {
    choose(event);
    if (!event.detail) panel.focus({ preventScroll: true }); // by Enter or Space
  });
  byId("close").addEventListener("click", close);
  document.addEventListener("keydown", (event) => event.key === "Escape" && close());
}
