// Builds elements. A string is always added as text, so nothing is ever read as markup.

export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const built = new WeakMap();

// Makes a parent's children match rows of [key, data, build]. A row whose data is unchanged keeps
// its element, and so its focus, its selection and what was typed into it.
export function keyed(parent, rows) {
  const before = built.get(parent) ?? new Map();
  const after = new Map();
  for (const [key, data, build] of rows.filter(Boolean)) {
    const stamp = JSON.stringify(data);
    const old = before.get(key);
    after.set(key, old?.stamp === stamp ? old : { stamp, element: build(data, old?.element) });
  }
  const wanted = new Set([...after.values()].map((row) => row.element));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of wanted) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
  built.set(parent, after);
}
