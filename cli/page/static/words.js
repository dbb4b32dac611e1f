// Amounts and names as the page writes them.

const decimal = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const UNITS = [
  ["Ti", 2 ** 20],
  ["Gi", 2 ** 10],
];

export const number = (value) => decimal.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (items, amount) => items.reduce((total, each) => total + amount(each), 0);
export const shortModel = (model) => model.replace(/^(NVIDIA|Tesla) (GeForce )?/, "");
export const tenantName = (tenant) =>
  tenant.pod ? `${tenant.namespace}/${tenant.pod}` : "a process of no pod";

export function size(mib) {
  if (!mib) return "0";
  const [unit, scale] = UNITS.find(([, each]) => mib >= each) ?? ["Mi", 1];
  return number(mib / scale).replace(",", "") + unit;
}

export function age(created) {
  const minutes = Math.floor((Date.now() - Date.parse(created)) / 60000);
  if (Number.isNaN(minutes)) return "";
  if (minutes < 1) return "just now";
  if (minutes < 120) return `${minutes} min`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} days`;
}
