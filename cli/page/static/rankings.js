// The tables of namespaces, queues and pods, each ranked by what it is granted.

import * as address from "./address.js";
import { swatch } from "./colours.js";
import { attributes, byId, el, refresh } from "./dom.js";
import { amount, ranked, total } from "./holdings.js";
import { frame, MOST } from "./panels.js";
import { badge } from "./tiles.js";
import { size, tenantName } from "./words.js";

function table(id, holders, label, whenEmpty = "") {
  const row = (holder) => {
    const { granted, used, idle } = total(holder.shares);
    const cells = [size(granted), amount(used), amount(idle)].map((each) => el("td", each));
    return el("tr", attributes(el("th", label(holder)), { scope: "row" }), cells);
  };
  refresh(frame(byId(id), holders.length, whenEmpty), holders.slice(0, MOST).map(row));
}

/** No tab stop, as the filter in the header does the same. */
const namespaceLink = ({ name }) =>
  attributes(el("a", swatch(name), name), {
    href: address.link({ namespace: name }),
    tabindex: -1,
    "data-namespace": name,
  });

function queueLabel({ name, shares }) {
  const namespaces = new Set(shares.map((each) => each.tenant.namespace));
  return [name || "(none)", " ", el("span.aside", [...namespaces].sort().join(", "))];
}

function podLabel({ name, shares }) {
  const tenants = shares.map((each) => each.tenant);
  const cards = new Set(tenants.map((each) => (each.index === null ? each.uuid : `card ${each.index}`)));
  const notes = [tenants[0].node, [...cards].join(", "), ...new Set(tenants.map((each) => each.attachment))];
  return [
    swatch(tenants[0].namespace),
    name,
    " ",
    el("span.aside", notes.filter(Boolean).join(" · ")),
    tenants.some((each) => each.over) && badge({ tone: "bad", label: "▲ over" }),
  ];
}

function queues(cluster, { shares, active }) {
  if (!cluster.queues.length) return [];
  const queueOf = new Map(
    cluster.queues.flatMap(({ name, namespaces }) => namespaces.map((each) => [each, name])),
  );
  const holding = ranked(shares, (tenant) => queueOf.get(tenant.namespace) ?? "");
  const empty = cluster.queues.filter(({ name }) => !active && !holding.some((each) => each.name === name));
  return [...holding, ...empty.map(({ name }) => ({ name, shares: [] }))];
}

export function show(cluster, shown) {
  table(
    "teams",
    ranked(shown.shares, (tenant) => tenant.namespace),
    namespaceLink,
  );
  // A queue holds more than the one namespace that can be read.
  table("queues", cluster.podsKnown && !cluster.onlyNamespace ? queues(cluster, shown) : [], queueLabel);
  const none = shown.podsKnown ? "None has a share." : "They cannot be read.";
  table(
    "pods",
    shown.byPod ? ranked(shown.shares, tenantName) : [],
    podLabel,
    cluster.nodesKnown ? "" : none,
  );
}

export function watch() {
  byId("teams").addEventListener("click", (event) => {
    const { namespace } = event.target.closest("a")?.dataset ?? {};
    if (!namespace || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    address.go({ namespace });
    scrollTo(0, 0);
  });
}
