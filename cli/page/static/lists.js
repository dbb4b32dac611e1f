// The lists beside the map: waiting pods, pods whose card is not shown, and policies.

import { usage } from "./bar.js";
import { swatch } from "./colours.js";
import { arrange, attributes, byId, el, refresh } from "./dom.js";
import { age, number } from "./words.js";

const MOST = 100;
const waiting = byId("waiting");
let items = new Map(); // by UID: an item outlives its text, so that its button keeps the focus

const title = (pod, note) =>
  el("p.line", el("b", swatch(pod.namespace), `${pod.namespace}/${pod.name}`), el("span", note));
const buttons = () => [...waiting.querySelectorAll("button")];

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

function frame(panel, total, whenEmpty, shown = MOST) {
  panel.hidden = !total && !whenEmpty;
  panel.querySelector(".count").textContent = number(total);
  const more = total > shown ? `And ${number(total - shown)} more: narrow them with the filters.` : "";
  panel.lastElementChild.textContent = total ? more : whenEmpty;
  return panel.querySelector("ul");
}

async function copy(button, code) {
  getSelection().selectAllChildren(code); // for Ctrl-C, should the clipboard be refused
  const copied = await navigator.clipboard?.writeText(code.textContent).then(
    () => true,
    () => false,
  );
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function makeItem(pod) {
  const code = el("code", `kubectl gpuslice why -n ${pod.namespace} ${pod.name}`);
  const button = attributes(el("button", "Copy"), { tabindex: -1, "aria-label": `Copy ${code.textContent}` });
  button.addEventListener("click", () => copy(button, code));
  return el("li", el("div"), el("p.command", code, button));
}

function showWaiting(pods, filtered) {
  const hadFocus = waiting.contains(document.activeElement);
  const oldest = pods.toSorted((a, b) => a.created.localeCompare(b.created)).slice(0, MOST);
  items = new Map(oldest.map((pod) => [pod.uid, items.get(pod.uid) ?? makeItem(pod)]));
  for (const pod of oldest) {
    const asks = `Asks for ${pod.asks}${pod.target && `, to attach to ${pod.target}`}`;
    const text = [title(pod, age(pod.created)), el("p.asks", asks), reason(pod.reason)];
    refresh(items.get(pod.uid).firstChild, text);
  }
  arrange(frame(waiting, pods.length, filtered ? "None passes the filters." : "None."), [...items.values()]);
  if (!buttons().some((each) => each.tabIndex === 0)) buttons()[0]?.setAttribute("tabindex", 0);
  if (hadFocus && !waiting.contains(document.activeElement)) waiting.focus({ preventScroll: true });
}

const unmappedItem = (pod) =>
  el(
    "li",
    title(pod, `${pod.phase} on ${pod.node}`),
    pod.fault && el("p.reason", pod.fault),
    pod.shares.map((each) =>
      el(
        "p.reason",
        `${each.container}: ${usage(each)}`,
        each.attachment && `, ${each.attachment}`,
        each.over && " ▲ over",
        " on ",
        el("code", each.uuid),
      ),
    ),
  );

const policyItem = (policy) =>
  el(
    "li",
    el("p.line", el("b", policy.name), el("span", policy.kind)),
    el(
      "p.fields",
      policy.fields.map((each) => el("code", each)),
    ),
  );

export function show(cluster, shown) {
  showWaiting(shown.waiting, shown.active);
  refresh(
    frame(byId("unmapped"), shown.unmapped.length, ""),
    shown.unmapped.slice(0, MOST).map(unmappedItem),
  );
  const none = cluster.missing.length ? "None that can be read." : "None: the defaults apply.";
  refresh(frame(byId("policies"), cluster.policies.length, none, Infinity), cluster.policies.map(policyItem));
}

/** The waiting pods are one tab stop, with the arrow keys inside it. */
export function watch() {
  waiting.addEventListener("keydown", (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const next = step && buttons()[buttons().indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    for (const each of buttons()) each.tabIndex = each === next ? 0 : -1;
    next.focus();
  });
}
