// What is notable about a card. A flag always has words, so that colour is never the only sign.

import { count, number, size } from "./words.js";

export const hasProblem = (card) =>
  !card.healthy || card.withdrawn || card.strays.length > 0 || card.tenants.some((each) => each.over);

export const takesPods = (node, card) => !node.fault && card.healthy && !card.withdrawn;

export function flags(card) {
  const over = card.tenants.filter((each) => each.over).length;
  const strays = card.strays.length;
  const most = Math.max(card.limitMiB, card.grantedMiB);
  const flag = (tone, label, meaning) => ({ tone, label, meaning });
  return [
    !card.healthy && flag("bad", "unhealthy", card.problem || "It takes no new pod."),
    card.cordoned && flag("warn", "cordoned", "It takes no new pod until kubectl gpuslice uncordon."),
    card.withdrawn && !card.cordoned && flag("warn", "withdrawn", "A policy keeps new pods off it."),
    over && flag("bad", `▲ ${over} over`, `Using more memory than granted: ${count(over, "container")}.`),
    strays && flag("warn", count(strays, "stray"), "It is used by something that has no share of it."),
    most > card.memoryMiB &&
      flag("info", "overcommit", `Up to ${size(most)} is granted of a real ${size(card.memoryMiB)}.`),
    card.limitCore > 100 &&
      flag(
        "info",
        `compute ×${number(card.limitCore / 100)}`,
        `Up to ${card.limitCore}% of compute is granted.`,
      ),
    card.keptFor && flag("info", "one namespace", `For now it takes only the pods of ${card.keptFor}.`),
    !card.grantedKnown && flag("info", "partial", "Not every share is known, so the rest may not be free."),
    !card.limitKnown && flag("info", "limit unknown", "A policy may reserve or overcommit some of it."),
  ].filter(Boolean);
}
