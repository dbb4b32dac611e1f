// The browser's storage, which may be blocked. What was to be stored then lasts until a reload.

export function stored(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
