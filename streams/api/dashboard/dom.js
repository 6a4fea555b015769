// Builds elements. Strings only ever become text nodes, so users' text cannot become markup.
const listeners = new WeakSet();

function listen(element, type, handler) {
  listeners.add(element);
  element.addEventListener(type, handler);
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) listen(element, name.slice(2), value);
    // The page's content security policy allows styles only through this property.
    else if (name === "style") element.style.cssText = value;
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const h = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// An element that listens is always replaced, because its handler may hold the figures of an earlier refresh.
function patch(container, fresh) {
  const nodes = [...fresh.childNodes];
  while (container.childNodes.length > nodes.length) container.lastChild.remove();
  nodes.forEach((node, n) => {
    const old = container.childNodes[n];
    if (!old) container.append(node);
    else if (listeners.has(old) || listeners.has(node) || !old.cloneNode().isEqualNode(node.cloneNode())) {
      old.replaceWith(node);
    } else patch(old, node);
  });
}

// Replaces what has changed, and leaves the keyboard and any selected text where they were.
export function fill(container, ...children) {
  const fresh = h("div", null, children);
  if (fresh.innerHTML === container.innerHTML) return;
  const controls = () => [...container.querySelectorAll("a, button")];
  const focused = document.activeElement;
  const twins = () => controls().filter((one) => one.outerHTML === focused.outerHTML);
  const place = container.contains(focused) ? twins().indexOf(focused) : -1;
  patch(container, fresh);
  if (place >= 0) twins()[place]?.focus({ preventScroll: true });
}

// Users' text may run from right to left, which must not reorder the words around it.
export const theirs = (text) => h("bdi", null, text);

export const box = (classes, ...children) => h("div", { class: classes }, children);
export const dot = (colour) => h("span", { class: "dot", style: `background:${colour}` });
export const soft = (...text) => h("span", { class: "soft" }, text);
export const tag = (text, tone = "soft") => h("span", { class: `tag ${tone}` }, text);
export const note = (...text) => h("p", { class: "soft" }, text);
export const banner = (tone, ...text) => h("p", { class: `banner ${tone}` }, text);
export const code = (text) => h("code", null, text);
export const card = (title, ...body) => h("section", { class: "card" }, h("h2", null, title), body);
export const tile = (name, value, remark) => box("card", soft(name), h("b", null, value), remark && soft(remark));
export const rows = (items, row) =>
  h(
    "ul",
    { class: "rows" },
    items.map((item) => h("li", null, row(item))),
  );
export const figure = (...text) => h("td", { class: "number" }, text);
export const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);

export const percent = (share) => `${Math.round(share * 100)}%`;
export const count = (number) => Math.round(number).toLocaleString();
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const signed = (number, digits = 2) => (number < 0 ? "−" : "+") + Math.abs(number).toFixed(digits);

export const address = (page, name) => `#/${page}${name ? `?${new URLSearchParams({ name })}` : ""}`;
export const link = (page, name) => h("a", { href: address(page, name) }, theirs(name));
export const pageLink = (page, text, name) => h("a", { href: address(page, name) }, text);

export function table(headings, body) {
  const cell = (value) => (value?.tagName === "TD" ? value : h("td", null, value));
  const head = h(
    "tr",
    null,
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  const lines = body.map((cells) => h("tr", null, cells.map(cell)));
  return box("scrolls", h("table", null, h("thead", null, head), h("tbody", null, lines)));
}

export function form(submit, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    submit();
  }
  return h("form", { onsubmit }, children);
}
