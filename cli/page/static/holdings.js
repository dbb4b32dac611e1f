// What pods, namespaces and queues hold: granted, in use and idle. An amount that is unknown is null.

import { size, sum, tenantName } from "./words.js";

export const IDLE_MINUTES = 10;

export const isIdle = (tenant) =>
  Boolean(tenant.idleSince) && Date.now() / 1000 - tenant.idleSince >= IDLE_MINUTES * 60;

/** A plain init container runs beside those before it, and gets only what that needs beyond its pod's room. */
export function sharesOf(tenants) {
  const lasting = tenants.filter((each) => !each.init).map((tenant) => ({ tenant, mib: tenant.grantedMiB }));
  if (lasting.length === tenants.length) return lasting;
  const running = new Map();
  const peaks = new Map();
  for (const tenant of tenants) {
    const name = `${tenantName(tenant)} ${tenant.uuid}`;
    const mib = (running.get(name) ?? 0) + tenant.grantedMiB;
    if (!tenant.init) running.set(name, mib);
    else if (mib > (peaks.get(name)?.mib ?? 0)) peaks.set(name, { tenant, mib });
  }
  const beyond = ([name, { tenant, mib }]) => ({ tenant, mib: Math.max(0, mib - (running.get(name) ?? 0)) });
  return [...lasting, ...[...peaks].map(beyond)];
}

/** `whole` is false if some shares are not measured. An init container that has ended never is. */
function measured(shares, isKnown, amount) {
  const known = shares.filter(({ tenant }) => isKnown(tenant));
  const whole = shares.every(({ tenant }) => tenant.init || isKnown(tenant));
  return { mib: known.length || !shares.length ? sum(known, amount) : null, whole };
}

export const total = (shares) => ({
  granted: sum(shares, (each) => each.mib),
  used: measured(
    shares,
    (tenant) => tenant.usedMiB !== null,
    (each) => each.tenant.usedMiB,
  ),
  idle: measured(
    shares,
    (tenant) => tenant.usedCore !== null,
    (each) => (isIdle(each.tenant) ? each.mib : 0),
  ),
});

/** A lower bound of 0 says nothing. */
export const amount = ({ mib, whole }) =>
  whole && mib !== null ? size(mib) : mib ? `≥ ${size(mib)}` : "unknown";

/** The largest holder first. */
export const ranked = (shares, nameOf) =>
  [...Map.groupBy(shares, (each) => nameOf(each.tenant))]
    .map(([name, its]) => ({ name, shares: its, granted: sum(its, (each) => each.mib) }))
    .sort((a, b) => b.granted - a.granted || (a.name < b.name ? -1 : 1));
