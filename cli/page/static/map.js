// The map of nodes. Each has a box of about the right height, and only those near the viewport are drawn.

import { arrange, attributes, byId, el, refresh } from "./dom.js";
import * as tiles from "./tiles.js";

const TILE_WIDTH = 200;
const HEADING_WIDTH = 124;
const map = byId("map");
const boxes = new Map(); // by node name
const boxOf = new WeakMap();
let order = [];
let filterKey = "";
let current = null; // the map's one tab stop: { box, uuid }

const nearness = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) boxOf.get(target).near = isIntersecting;
    for (const { target } of entries) update(boxOf.get(target));
  },
  { rootMargin: "600px 0px" },
);

new ResizeObserver(([{ contentRect }]) => {
  const columns = Math.floor((contentRect.width - (innerWidth > 700 ? HEADING_WIDTH : 0)) / TILE_WIDTH);
  // Powers of two suit nodes, which mostly have 2, 4 or 8 cards.
  const even = columns >= 8 ? 8 : columns >= 4 ? 4 : Math.max(1, columns);
  requestAnimationFrame(() => map.style.setProperty("--columns", even));
}).observe(map);

export const cardsOf = (box) => [...box.row.cards, ...box.row.leftOut];
export const all = () => order;
export const find = (name) => boxes.get(name);
export const columns = () => Number(map.style.getPropertyValue("--columns")) || 1;
export const position = () => current;
export const currentTile = () => current?.box.tiles.get(current.uuid);

function make(name) {
  const element = attributes(el("div.node"), { role: "group", "aria-label": name });
  const box = { element, near: false, drawn: null, tiles: new Map() };
  boxOf.set(element, box);
  boxes.set(name, box);
  nearness.observe(element);
  return box;
}

function draw(box) {
  const { node, leftOut } = box.row;
  if (!box.drawn) box.element.append(el("div.about"), el("div.faults"), el("div.tiles"));
  const [about, faults, grid] = box.element.children;
  refresh(about, tiles.heading(node));
  refresh(faults, tiles.fault(node));
  const before = box.tiles;
  box.tiles = new Map();
  for (const card of cardsOf(box)) {
    // A tile outlives its contents, and so keeps the focus.
    const tile = before.get(card.uuid) ?? attributes(el("button"), { tabindex: -1, "data-uuid": card.uuid });
    (leftOut.includes(card) ? tiles.drawLeftOut : tiles.drawCard)(tile, node, card);
    box.tiles.set(card.uuid, tile);
  }
  arrange(grid, [...box.tiles.values()]);
  box.drawn = { node, filterKey };
}

function update(box) {
  if (box.near || box === current?.box) {
    if (box.drawn?.node !== box.row.node || box.drawn.filterKey !== filterKey) draw(box);
  } else if (box.drawn) {
    box.element.replaceChildren();
    box.tiles.clear();
    box.drawn = null;
  }
}

export function moveTo(box, uuid) {
  const left = current?.box;
  currentTile()?.setAttribute("tabindex", -1);
  current = box ? { box, uuid } : null;
  if (box) update(box);
  currentTile()?.setAttribute("tabindex", 0);
  if (left) update(left);
}

export const moveToTile = (tile) => moveTo(boxOf.get(tile.closest(".node")), tile.dataset.uuid);

function keepTabStop(oldPlace) {
  if (order.includes(current?.box) && currentTile()) return;
  const usable = (box) => cardsOf(box).length;
  const box = order.slice(oldPlace).find(usable) ?? order.findLast(usable);
  moveTo(box, box && cardsOf(box)[0].uuid);
}

export function show({ rows, key }) {
  const hadFocus = map.contains(document.activeElement);
  const oldPlace = key === filterKey ? Math.max(0, order.indexOf(current?.box)) : 0;
  filterKey = key;
  order = rows.map((row) => Object.assign(boxes.get(row.node.name) ?? make(row.node.name), { row }));
  const staying = new Set(order);
  for (const [name, box] of boxes) {
    if (staying.has(box)) continue;
    nearness.unobserve(box.element);
    boxes.delete(name);
  }
  arrange(
    map,
    order.map((box) => box.element),
  );
  for (const box of order) {
    box.element.style.setProperty("--cards", cardsOf(box).length);
    update(box);
  }
  keepTabStop(oldPlace);
  if (hadFocus && !map.contains(document.activeElement)) currentTile()?.focus({ preventScroll: true });
}
