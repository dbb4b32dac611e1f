// Moving through the map by keyboard. It goes by the data, as most cards are not drawn.

import * as details from "./details.js";
import { byId } from "./dom.js";
import * as map from "./map.js";

const PAGE = 6;

/** The cards as they lie on the screen, line by line. */
function lines() {
  const width = map.columns();
  return map.all().flatMap((box) => {
    const cards = map.cardsOf(box).map(({ uuid }) => ({ box, uuid }));
    const length = Math.ceil(cards.length / width);
    return Array.from({ length }, (_, line) => cards.slice(line * width, (line + 1) * width));
  });
}

function target(key) {
  const grid = lines();
  const from = map.position();
  const isCurrent = (each) => each.box === from.box && each.uuid === from.uuid;
  const line = grid.findIndex((each) => each.some(isCurrent));
  const column = grid[line].findIndex(isCurrent);
  const down = (by) => {
    const to = grid[Math.max(0, Math.min(grid.length - 1, line + by))];
    return to[column] ?? to.at(-1);
  };
  return {
    ArrowLeft: grid[line][column - 1] ?? grid[line - 1]?.at(-1) ?? from,
    ArrowRight: grid[line][column + 1] ?? grid[line + 1]?.[0] ?? from,
    ArrowUp: down(-1),
    ArrowDown: down(1),
    PageUp: down(-PAGE),
    PageDown: down(PAGE),
    Home: grid[0][0],
    End: grid.at(-1).at(-1),
  }[key];
}

export function watch() {
  byId("map").addEventListener("keydown", (event) => {
    const to = !(event.altKey || event.ctrlKey || event.metaKey) && map.position() && target(event.key);
    if (!to) return;
    event.preventDefault();
    map.moveTo(to.box, to.uuid);
    map.currentTile().focus({ preventScroll: true });
    map.currentTile().scrollIntoView({ block: "nearest" });
    details.open();
  });
}
