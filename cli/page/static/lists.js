// The lists beside the map: blocked workloads, pods whose card is not shown, and policies.

import { usage } from "./bar.js";
import { byId, el, refresh } from "./dom.js";
import { command, frame, MOST, title } from "./panels.js";
import { age, count } from "./words.js";

const blockedItem = (workload) =>
  el(
    "li",
    title(workload, age(workload.refused)),
    el(
      "p.asks",
      `This ${workload.kind} cannot create ${workload.lacking ? count(workload.lacking, "pod") : "pods"}`,
    ),
    el("p.reason", workload.reason),
    command(`kubectl describe resourcequota -n ${workload.namespace}`),
  );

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
  // Without nodes no card is shown, and the table of pods has the shares.
  const unmapped = shown.unmapped.filter((pod) => cluster.nodesKnown || pod.fault);
  refresh(frame(byId("blocked"), shown.blocked.length, ""), shown.blocked.slice(0, MOST).map(blockedItem));
  refresh(frame(byId("unmapped"), unmapped.length, ""), unmapped.slice(0, MOST).map(unmappedItem));
  const none = cluster.missing.length ? "None that can be read." : "None: the defaults apply.";
  refresh(frame(byId("policies"), cluster.policies.length, none, Infinity), cluster.policies.map(policyItem));
}
