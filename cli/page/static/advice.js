// The change that would let a waiting pod run. The server works it out when asked, as `why` does.

import { el, fill } from "./dom.js";
import { command } from "./panels.js";

const sentence = (text) => text[0].toUpperCase() + text.slice(1);

function step(change) {
  const unsure = change.checked === false && " (this may not be enough)";
  // Without these words, a reader may take the command for the way to wait.
  const now = change.command?.startsWith("kubectl delete") && ", or end it now with this command:";
  return [el("p", sentence(change.text), unsure, now), change.command && command(change.command)];
}

const plan = ({ node, changes }, at) => [
  el("h3", `${at ? "Or" : "Smallest change"}, to run on ${node}`),
  changes.map(step),
  changes.some((each) => each.patch) && el("p", "Then create the pod again"),
];

const told = ({ summary, plans, nearest, queue, notes, missing }) => [
  plans.length ? plans.map(plan) : el("p", `It ${summary}.`),
  !plans.length && nearest.length > 0 && el("p", "None of the few changes that were tried is enough."),
  [...queue, ...notes].map((each) => el("p.note", sentence(each))),
  missing.length > 0 && el("p.note", `For a full answer you need the right to ${missing.join("; ")}.`),
  el("p.note", `As of ${new Date().toLocaleTimeString()}.`),
];

async function ask(pod) {
  const response = await fetch(`why?${new URLSearchParams({ pod })}`);
  if (!response.ok) throw new Error(await response.text());
  return told(await response.json());
}

/** An element that fills itself. `pod` is namespace/name. */
export function advice(pod) {
  const made = el("div.advice", el("p.note", "Working it out…"));
  made.role = "status";
  ask(pod)
    .catch((error) => el("p.note", `There is no answer: ${error.message}`))
    .then((children) => fill(made, children));
  return made;
}
