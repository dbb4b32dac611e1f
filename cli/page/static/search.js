// What a search finds. Each of its terms must match a name, the model or the UUID.

const UUID_DIGITS = 6; // fewer are in most clusters' UUIDs by chance

const words = (text) =>
  ` ${text
    .split(/[^\p{L}\p{N}]+/u)
    .filter(Boolean)
    .join(" ")} `;
const bare = (uuid) => uuid.replace(/^(gpu|mig)-/, "");

function matcher(term) {
  // Any part of a name will do, but not a part of a number: node-1 is not node-10.
  const literal = term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const inName = new RegExp(
    `${/^\d/.test(term) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(term) ? "(?!\\d)" : ""}`,
  );
  const inModel = words(term);
  const inUuid = bare(term).length >= UUID_DIGITS && bare(term);
  return (names, model, uuid) =>
    inName.test(names) ||
    (model && words(model).includes(inModel)) ||
    term === uuid ||
    (inUuid && uuid.includes(inUuid));
}

/** Gives a test of some names and, if they are on one, their card. */
export function parse(query) {
  const terms = query.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
  return (names, { model = "", uuid = "" } = {}) =>
    terms.every((matches) => matches(names.toLowerCase(), model.toLowerCase(), uuid.toLowerCase()));
}
