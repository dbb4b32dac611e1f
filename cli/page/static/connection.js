// Follows the server's feed, and keeps the cluster's state from it.

const RETRY_MS = 1000;
const SILENCE_MS = 30000; // the server speaks every few seconds; a dead tunnel reports no error

export function follow(onChange, onState) {
  let entries = new Map();
  let rest, source, timer;

  function apply(update) {
    for (const { node, pods } of update.nodes ?? []) {
      // Tiles are known by UUID, and a card that never answered has none.
      const leftOut = node.leftOut.map((card, at) => ({ ...card, uuid: card.uuid || `unknown-${at + 1}` }));
      entries.set(node.name, { ...node, leftOut, pods });
    }
    if (update.names) entries = new Map(update.names.map((name) => [name, entries.get(name)]));
    rest = update.rest ?? rest;
    onChange({ nodes: [...entries.values()], ...rest });
  }

  function after(ms, action) {
    clearTimeout(timer);
    timer = setTimeout(action, ms);
  }

  function lose() {
    source.close();
    onState("lost");
    after(RETRY_MS, connect);
  }

  function connect() {
    source?.close();
    clearTimeout(timer);
    // A browser allows six connections to a host, so a tab in the background gives up its own.
    if (document.hidden) return onState("paused");
    source = new EventSource("events");
    source.onerror = lose;
    source.addEventListener("quiet", () => after(SILENCE_MS, lose));
    source.onmessage = (event) => {
      after(SILENCE_MS, lose);
      apply(JSON.parse(event.data));
      onState("live");
    };
    after(SILENCE_MS, lose);
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}
