// Builds elements. A string only ever becomes a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

/** `spec` is a tag and its classes, as in "p.note". Children that are false, null or "" are left out. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  return fill(made, children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return parent;
}

export function attributes(element, values) {
  for (const [name, value] of Object.entries(values)) element.setAttribute(name, value);
  return element;
}

/** Leaves alone the children that stay, since moving one would take away its focus and selection. */
export function arrange(parent, wanted) {
  const staying = new Set(wanted);
  for (const child of [...parent.children]) if (!staying.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Like `fill`, but keeps each element that would come out the same. */
export function refresh(parent, ...children) {
  const old = [...parent.children];
  const keep = (child) => {
    const at = old.findIndex((each) => each.isEqualNode(child));
    return at < 0 ? child : old.splice(at, 1)[0];
  };
  arrange(parent, children.flat(Infinity).filter(Boolean).map(keep));
}
