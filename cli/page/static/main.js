// Joins the feed and the filters to the parts of the page.

import { showLegend } from "./colours.js";
import { follow } from "./connection.js";
import * as details from "./details.js";
import { byId, el, refresh } from "./dom.js";
import * as filters from "./filters.js";
import * as keys from "./keys.js";
import * as lists from "./lists.js";
import * as map from "./map.js";
import * as summary from "./summary.js";
import * as theme from "./theme.js";

const STATES = { live: "Live", lost: "Reconnecting", paused: "Paused" };
const AGES_MS = 30000;
let cluster = null;

function whyEmpty() {
  if (cluster.nodes.length) return "No card passes the filters.";
  return cluster.missing.length
    ? "No node can be shown."
    : "No node has cards yet. Try kubectl gpuslice doctor.";
}

function show() {
  if (!cluster) return;
  const shown = filters.apply(cluster);
  refresh(
    byId("missing"),
    cluster.missing.map((each) => el("p.notice", each)),
  );
  summary.show(cluster, shown);
  map.show(shown);
  details.show();
  lists.show(cluster, shown);
  byId("empty").textContent = shown.rows.length ? "" : whyEmpty();
}

function showState(state) {
  if (byId("status").dataset.state === state) return;
  byId("status").dataset.state = state;
  byId("status").textContent = STATES[state];
  byId("lost").hidden = state !== "lost";
}

for (const part of [theme, keys, details, lists]) part.watch();
filters.watch(() => {
  show();
  scrollTo(0, 0);
});
follow((latest) => {
  cluster = latest;
  showLegend(filters.offer(cluster));
  show();
}, showState);
setInterval(show, AGES_MS);
