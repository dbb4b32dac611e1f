// The filters: their controls, and what passes them.

import * as address from "./address.js";
import { byId, el, refresh } from "./dom.js";
import { hasProblem } from "./flags.js";
import { sharesOf } from "./holdings.js";
import * as search from "./search.js";

const NAMES = ["q", "namespace", "model", "problems"];
const { chosen } = address;
let found;

const active = () => NAMES.some((name) => chosen[name]);
const inNamespace = (each) => !chosen.namespace || each.namespace === chosen.namespace;
const ofModel = (each) => !chosen.model || each.model === chosen.model;
const tenantText = (each) => `${each.node} ${each.namespace}/${each.pod} ${each.container}`;

function showControls() {
  found = search.parse(chosen.q);
  for (const name of ["q", "namespace", "model"]) {
    if (byId(name).value !== chosen[name]) byId(name).value = chosen[name];
  }
  byId("problems").checked = Boolean(chosen.problems);
  byId("clear").hidden = !active();
}

export function watch(onChange) {
  function choose(values) {
    address.go(values);
    scrollTo(0, 0);
  }
  address.watch(NAMES, () => {
    showControls();
    onChange();
  });
  byId("filters").addEventListener("input", ({ target }) =>
    choose({ [target.id]: target.type === "checkbox" ? (target.checked ? "1" : "") : target.value }),
  );
  byId("clear").addEventListener("click", () => {
    byId("q").focus();
    choose(Object.fromEntries(NAMES.map((name) => [name, ""])));
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("q") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    byId("q").select();
    byId("q").focus();
  });
  showControls();
}

/** Offers what the cluster has, and also the chosen value, which may have gone. Returns the namespaces. */
export function offer(cluster) {
  const listed = [...cluster.waiting, ...cluster.blocked, ...cluster.unmapped];
  const namespaces = new Set(listed.map((each) => each.namespace));
  const models = new Set();
  for (const node of cluster.nodes) {
    for (const card of node.leftOut) models.add(card.model);
    for (const card of node.cards) {
      models.add(card.model);
      for (const each of [...card.tenants, ...card.strays]) namespaces.add(each.namespace);
    }
  }
  const option = (value, text = value) => Object.assign(el("option", text), { value });
  const sorted = (values) => [...new Set(values)].filter(Boolean).sort();
  for (const [name, values] of [
    ["namespace", namespaces],
    ["model", models],
  ]) {
    const options = sorted([...values, chosen[name]]).map((each) => option(each));
    refresh(byId(name), option("", `All ${name}s`), options);
  }
  showControls();
  return sorted(namespaces);
}

/** Whether a tenant is what was looked for. The others on its card are drawn faintly. */
export const wanted = (card, tenant) => inNamespace(tenant) && (!chosen.q || found(tenantText(tenant), card));

function passes(node, card) {
  if (!ofModel(card) || (chosen.problems && !node.fault && !hasProblem(card))) return false;
  if (!chosen.namespace && found(node.name, card)) return true;
  return [...card.tenants, ...card.strays].some((each) => wanted(card, each));
}

function row(node) {
  const cards = node.cards.filter((card) => passes(node, card));
  const leftOut = node.leftOut.filter((card) => !chosen.namespace && ofModel(card) && found(node.name, card));
  const bare = !chosen.namespace && !chosen.model && (node.fault || !chosen.problems) && found(node.name);
  return (cards.length || leftOut.length || bare) && { node, cards, leftOut };
}

function shares(rows, unmapped) {
  const passing = [];
  for (const card of rows.flatMap((each) => each.cards)) {
    passing.push(...sharesOf(card.tenants).filter(({ tenant }) => wanted(card, tenant)));
  }
  const isWanted = ({ tenant }) =>
    tenant.index === null && ofModel(tenant) && (!chosen.problems || tenant.over) && wanted(tenant, tenant);
  return passing.concat(unmapped.flatMap((pod) => sharesOf(pod.shares).filter(isWanted)));
}

export function apply(cluster) {
  const named = (each, ...more) =>
    inNamespace(each) && found(`${each.namespace}/${each.name} ${more.join(" ")}`);
  const pod = (each) => named(each, each.node, each.asks, each.reason);
  const rows = cluster.nodes.map(row).filter(Boolean);
  const { onlyNamespace } = cluster;
  return {
    active: active(),
    key: JSON.stringify(NAMES.map((name) => chosen[name])),
    // Whether the figures are of some pods, and not of whole cards.
    byPod: Boolean(chosen.namespace || chosen.q) || !cluster.nodesKnown,
    podsKnown: cluster.podsKnown && (!onlyNamespace || inNamespace({ namespace: onlyNamespace })),
    rows,
    shares: shares(rows, cluster.unmapped),
    waiting: cluster.waiting.filter(pod),
    blocked: cluster.blocked.filter((each) => named(each, each.kind, each.reason)),
    unmapped: cluster.unmapped.filter(pod),
  };
}
