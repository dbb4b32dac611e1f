// The filters: their controls, their place in the URL, and what passes them.

import { byId, el, refresh } from "./dom.js";
import { hasProblem } from "./flags.js";

const NAMES = ["q", "namespace", "model", "problems"];
const query = new URLSearchParams(location.search);
const chosen = Object.fromEntries(NAMES.map((name) => [name, query.get(name) ?? ""]));
let terms = [];

const active = () => NAMES.some((name) => chosen[name]);
const inNamespace = (each) => !chosen.namespace || each.namespace === chosen.namespace;
const ofModel = (each) => !chosen.model || each.model === chosen.model;
const tenantText = (each) => `${each.namespace}/${each.pod} ${each.container}`;

function found(text) {
  const lower = terms.length ? text().toLowerCase() : "";
  return terms.every((term) => lower.includes(term));
}

function showControls() {
  terms = chosen.q.toLowerCase().split(/\s+/).filter(Boolean);
  for (const name of ["q", "namespace", "model"]) {
    if (byId(name).value !== chosen[name]) byId(name).value = chosen[name];
  }
  byId("problems").checked = Boolean(chosen.problems);
  byId("clear").hidden = !active();
}

export function watch(onChange) {
  function choose(values) {
    Object.assign(chosen, values);
    const search = new URLSearchParams(Object.entries(chosen).filter(([, value]) => value)).toString();
    history.replaceState(null, "", search ? `?${search}` : location.pathname);
    showControls();
    onChange();
  }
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
  const namespaces = new Set([...cluster.waiting, ...cluster.unmapped].map((each) => each.namespace));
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
export const wanted = (card, tenant) =>
  inNamespace(tenant) && found(() => `${tenant.node} ${card.model} ${card.uuid} ${tenantText(tenant)}`);

function passes(node, card) {
  if (!ofModel(card) || (chosen.problems && !node.fault && !hasProblem(card))) return false;
  if (!chosen.namespace && found(() => `${node.name} ${card.model} ${card.uuid}`)) return true;
  return [...card.tenants, ...card.strays].some((each) => wanted(card, each));
}

function row(node) {
  const cards = node.cards.filter((card) => passes(node, card));
  const leftOut = node.leftOut.filter(
    (card) => !chosen.namespace && ofModel(card) && found(() => `${node.name} ${card.model} ${card.uuid}`),
  );
  const bare =
    !chosen.namespace && !chosen.model && (node.fault || !chosen.problems) && found(() => node.name);
  return (cards.length || leftOut.length || bare) && { node, cards, leftOut };
}

export function apply(cluster) {
  const pod = (each) =>
    inNamespace(each) &&
    found(() => `${each.namespace}/${each.name} ${each.node} ${each.asks} ${each.reason}`);
  return {
    active: active(),
    key: JSON.stringify(chosen),
    rows: cluster.nodes.map(row).filter(Boolean),
    waiting: cluster.waiting.filter(pod),
    unmapped: cluster.unmapped.filter(pod),
  };
}
