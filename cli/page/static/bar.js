// A card's bar: a slice as wide as each grant, with a strip for how much of that is in use.

import { hue } from "./colours.js";
import { attributes, el } from "./dom.js";
import { sharesOf } from "./holdings.js";
import { size, sum, tenantName } from "./words.js";

export const tenantKey = (tenant) => `${tenant.namespace}/${tenant.pod}/${tenant.container}`;

export function wide(element, part, whole) {
  element.style.width = `${Math.min(100, (100 * part) / (whole || 1))}%`;
  return element;
}

export function usage(tenant) {
  const granted = tenant.grantedMiB ? size(tenant.grantedMiB) : "";
  if (tenant.usedMiB === null) return `${granted} granted, use unknown`;
  return `uses ${size(tenant.usedMiB)} ${granted ? `of ${granted}` : "with no share"}`;
}

export const strip = (tenant) =>
  tenant.usedMiB === null ? el("i.use.unknown") : wide(el("i.use"), tenant.usedMiB, tenant.grantedMiB);

function widths(card) {
  const shares = sharesOf(card.tenants).filter((each) => each.mib > 0);
  // A whole card stays whole where others are overcommitted.
  if (shares.length === 1 && card.grantedKnown) shares[0].mib = Math.max(shares[0].mib, card.grantedMiB);
  return shares;
}

export function bar(card, wanted) {
  const shares = widths(card);
  const granted = Math.max(
    card.grantedMiB,
    sum(shares, (each) => each.mib),
  );
  const whole = Math.max(card.limitMiB, granted + sum(card.strays, (each) => each.usedMiB));

  function slice(tenant, mib, kind, ...children) {
    const made = wide(el(`span.slice.${kind}`, children), mib, whole);
    made.classList.toggle("over", tenant.over);
    made.classList.toggle("faint", !wanted(card, tenant));
    return attributes(made, {
      title: `${tenantName(tenant)}: ${usage(tenant)}${tenant.attachment && `, ${tenant.attachment}`}`,
      "data-tenant": tenantKey(tenant),
    });
  }

  return el(
    `span.bar${card.grantedKnown ? "" : ".partial"}`,
    shares.map(({ tenant, mib }) =>
      slice(tenant, mib, hue(tenant.namespace), el("span", tenant.over && "▲ ", tenant.pod), strip(tenant)),
    ),
    card.strays.map((each) => slice(each, each.usedMiB, "stray")),
    Math.max(card.limitMiB, granted) > card.memoryMiB && wide(el("i.edge"), card.memoryMiB, whole),
  );
}
