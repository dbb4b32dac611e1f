// Joins the feed and the filters to the parts of the page.

import * as address from "./address.js";
import { showLegend } from "./colours.js";
import { follow } from "./connection.js";
import * as details from "./details.js";
import { byId, el, refresh } from "./dom.js";
import * as filters from "./filters.js";
import * as keys from "./keys.js";
import * as lists from "./lists.js";
import * as map from "./map.js";
import * as rankings from "./rankings.js";
import * as summary from "./summary.js";
import * as theme from "./theme.js";
import * as waiting from "./waiting.js";
import { count } from "./words.js";

const STATES = { live: "Live", stale: "Out of date", lost: "Reconnecting", paused: "Paused" };
const AGES_MS = 30000;
const UNFOLDED = 2;
let cluster = null;

function whyEmpty() {
  if (cluster.nodes.length) return "No card passes the filters.";
  return cluster.missing.length
    ? "No node can be shown."
    : "No node has cards yet. Try kubectl gpuslice doctor.";
}

/** Several notices are folded, so that they do not push a tenant's pods out of sight. */
function showMissing({ missing }) {
  const box = byId("missing");
  const notices = missing.map((each) => el("p.notice", each));
  if (missing.length <= UNFOLDED) return refresh(box, notices);
  if (!box.querySelector("details")) refresh(box, el("details", el("summary.notice"), el("div")));
  const [title, list] = box.firstChild.children;
  title.textContent = `Not everything can be shown: ${count(missing.length, "notice")}`;
  refresh(list, notices);
}

function show() {
  if (!cluster) return;
  const shown = filters.apply(cluster);
  showMissing(cluster);
  summary.show(cluster, shown);
  rankings.show(cluster, shown);
  map.show(shown);
  details.show();
  waiting.show(cluster, shown);
  lists.show(cluster, shown);
  byId("empty").textContent = shown.rows.length ? "" : whyEmpty();
}

function showState(ofFeed) {
  const state = ofFeed === "live" && cluster.stale ? "stale" : ofFeed;
  if (byId("status").dataset.state === state) return;
  byId("status").dataset.state = state;
  byId("status").textContent = STATES[state];
  byId("lost").hidden = state !== "lost";
  byId("stale").hidden = state !== "stale";
}

for (const part of [theme, keys, details, rankings, waiting]) part.watch();
filters.watch(show);
address.watch(["why"], show);
follow((latest) => {
  cluster = latest;
  showLegend(filters.offer(cluster));
  show();
}, showState);
setInterval(show, AGES_MS);
