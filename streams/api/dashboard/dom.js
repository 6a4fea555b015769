// Builds elements. Strings only ever become text nodes, so users' text cannot become markup.
export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Replaces what has changed, and leaves the keyboard where it was.
export function fill(container, ...children) {
  const fresh = h("div", null, children);
  if (fresh.innerHTML === container.innerHTML) return;
  const focused = container.contains(document.activeElement) && document.activeElement.outerHTML;
  container.replaceChildren(...fresh.childNodes);
  if (focused) [...container.querySelectorAll("a, button")].find((one) => one.outerHTML === focused)?.focus({ preventScroll: true });
}

const COLOURS = ["#2f74d0", "#e08a1e", "#2a9d6f", "#c44f8e", "#7b61c9", "#3aa6c0", "#a68a2c", "#d1584a", "#6b7a90", "#74a832"];

// By id, so that a goal keeps its colour when shares change places.
export const colourOf = (id, goals) => COLOURS[goals.map((goal) => goal.id).sort().indexOf(id) % COLOURS.length] ?? "#9aa3b2";
export const dot = (colour) => h("span", { class: "dot", style: `background:${colour}` });
export const soft = (...text) => h("span", { class: "soft" }, text);
export const tag = (text, tone = "soft") => h("span", { class: `tag ${tone}` }, text);
export const empty = (...text) => h("p", { class: "soft" }, text);
export const code = (text) => h("code", null, text);
export const card = (title, ...body) => h("section", { class: "card" }, h("h2", null, title), body);
export const tile = (name, value, note) => h("div", { class: "card" }, soft(name), h("b", null, value), note && soft(note));
export const rows = (items, row) => h("ul", { class: "rows" }, items.map((item) => h("li", null, row(item))));
export const percent = (share) => `${Math.round(share * 100)}%`;
export const count = (number) => Math.round(number).toLocaleString();
export const signed = (number, digits = 2) => (number < 0 ? "−" : "+") + Math.abs(number).toFixed(digits);
export const link = (page, name, text = name) => h("a", { href: `#/${page}?${new URLSearchParams({ name })}` }, text);

export function when(time) {
  const today = new Date(time).toDateString() === new Date().toDateString();
  return new Date(time).toLocaleString([], today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}

export function table(headings, body) {
  const cell = (value) => (value?.tagName === "TD" ? value : h("td", null, value));
  const head = h("thead", null, h("tr", null, headings.map((text) => h("th", { scope: "col" }, text))));
  return h("table", null, head, h("tbody", null, body.map((cells) => h("tr", null, cells.map(cell)))));
}

export const figure = (...text) => h("td", { class: "number" }, text);

export function finder(page, label, value = "") {
  const input = h("input", { type: "search", "aria-label": label, placeholder: label, value, required: "" });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = link(page, input.value).hash;
  }
  return h("form", { onsubmit, role: "search" }, input, h("button", null, "Open"));
}
