// Elements. A string always becomes a text node, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child !== null && child !== undefined && child !== false) node.append(child);
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const dataOf = (id) => JSON.parse(document.getElementById(id)?.textContent ?? "null");
const faint = (...text) => el("p", { class: "faint" }, text);
const section = (id, title, ...children) => el("section", { id }, el("h2", {}, title), children);
const panel = (id, title, ...children) => el("div", { class: "panel", id }, el("h3", {}, title), children);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// A heading that starts with ">" marks a right-aligned column.
function table(headings, rows, kind) {
  const side = (column) => (headings[column]?.startsWith(">") ? "right" : undefined);
  const head = el("tr", {}, headings.map((text, i) => el("th", { class: side(i) }, text.replace(/^>/, ""))));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell, i) => el("td", { class: side(i) }, cell))));
  return el("div", { class: "scroll" },
    el("table", { class: kind }, headings.length > 0 && el("thead", {}, head), el("tbody", {}, body)));
}

// Draws the first items, and more of them on request.
function gradually(items, first, draw) {
  const box = el("div");
  const show = (count) => box.replaceChildren(...[
    draw(items.slice(0, count)),
    count < items.length &&
      el("button", { class: "plain more", onclick: () => show(count * 5) }, `Show more: ${items.length - count} left`),
  ].flat().filter(Boolean));
  show(first);
  return box;
}

// A table of cases, with a search box and a choice of order.
function caseList(items, words, orders, headings, cells) {
  const box = el("div");
  const search = el("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the cases", oninput: draw });
  const order = el("select", { "aria-label": "Order", onchange: draw }, Object.keys(orders).map((name) => el("option", {}, name)));
  function draw() {
    const wanted = search.value.toLowerCase().split(/\s+/);
    const key = orders[order.value];
    const shown = items.filter((item) => wanted.every((word) => words(item).toLowerCase().includes(word)));
    shown.sort((a, b) => key(a) - key(b) || 0);
    box.replaceChildren(shown.length ? gradually(shown, 100, (some) => table(headings, some.map(cells))) : faint("No case matches."));
  }
  draw();
  return [el("div", { class: "controls" }, search, order), box];
}

function banner(status, title, ...lines) {
  document.title = title;
  return el("header", { class: { 0: "good", 1: "bad" }[status] ?? "unsure" }, el("h1", {}, title), lines);
}

const findingLines = (findings) => findings.map((finding) => [
  el("p", {}, el("strong", {}, finding.code, finding.warning ? " (warning)" : "", ": "), finding.message),
  finding.details && el("pre", {}, finding.details),
]);
const commandLine = (text) => el("pre", { class: "command", title: "Runs this case alone" }, text);
