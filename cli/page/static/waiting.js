// The list of waiting pods. One of them may be open, and then shows the change to make.

import * as address from "./address.js";
import { advice } from "./advice.js";
import { arrange, attributes, byId, el, refresh } from "./dom.js";
import { command, frame, MOST, title } from "./panels.js";
import { age } from "./words.js";

const panel = byId("waiting");
let items = new Map(); // by UID: an item outlives its text, so that its buttons keep the focus

const key = (pod) => `${pod.namespace}/${pod.name}`;
const isOpen = (pod) => address.chosen.why === key(pod);
const buttons = () => [...panel.querySelectorAll("button")];

/** The scheduler's sentence, with each of its causes on a line. */
function reason(text) {
  const [, lead, causes] = text.match(/^(\d+\/\d+ nodes are available:) (.*)$/) ?? [];
  if (!lead) return el("p.reason", text);
  const lines = causes.split(/, (?=\d+ )(?![^(]*\))/);
  return el(
    "p.reason",
    lead,
    lines.map((each) => el("span.cause", each.replace(/^(\d+) /, "$1 × "))),
  );
}

function makeItem(pod) {
  const opener = attributes(el("button.opener", "What to change"), { tabindex: -1 });
  opener.addEventListener("click", () => address.go({ why: isOpen(pod) ? "" : key(pod) }));
  return el("li", el("div"), opener, command(`kubectl gpuslice why -n ${pod.namespace} ${pod.name}`));
}

function draw(item, pod) {
  const [text, opener] = item.children;
  const asks = `Asks for ${pod.asks}${pod.target && `, to attach to ${pod.target}`}`;
  refresh(text, title(pod, age(pod.created)), el("p.asks", asks), reason(pod.reason));
  opener.ariaExpanded = isOpen(pod);
  const given = item.querySelector(".advice");
  if (!isOpen(pod)) given?.remove();
  else if (!given) opener.after(advice(key(pod)));
}

export function show(cluster, { waiting, active, podsKnown }) {
  const hadFocus = panel.contains(document.activeElement);
  const oldest = waiting
    .toSorted((a, b) => a.created.localeCompare(b.created))
    .filter((pod, at) => at < MOST || isOpen(pod));
  items = new Map(oldest.map((pod) => [pod.uid, items.get(pod.uid) ?? makeItem(pod)]));
  for (const pod of oldest) draw(items.get(pod.uid), pod);
  const none = active
    ? "None passes the filters."
    : `None${cluster.onlyNamespace && ` in ${cluster.onlyNamespace}`}.`;
  arrange(frame(panel, waiting.length, podsKnown ? none : "They cannot be read.", oldest.length), [
    ...items.values(),
  ]);
  if (!buttons().some((each) => each.tabIndex === 0)) buttons()[0]?.setAttribute("tabindex", 0);
  if (hadFocus && !panel.contains(document.activeElement)) panel.focus({ preventScroll: true });
}

/** The waiting pods are one tab stop, with the arrow keys inside it. */
export function watch() {
  panel.addEventListener("keydown", (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const next = step && buttons()[buttons().indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    for (const each of buttons()) each.tabIndex = each === next ? 0 : -1;
    next.focus();
  });
}
