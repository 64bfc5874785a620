// Small pieces that every view uses. A string child always becomes a text node, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

// `selector` is a tag with classes, such as "span.muted". Attributes may come before the children.
function h(selector, ...children) {
  const [name, ...classes] = selector.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

const numberFormat = new Intl.NumberFormat("en");
const number = (value) => numberFormat.format(value);
const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base && unit < units.length - 1; unit++) value /= base;
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))} ${units[unit]}`.trim();
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (count) => scaled(count, 1000, ["", "k", "M", "G", "T"]);

const shapeText = (type) => `${type.dtype}[${type.shape.join("×")}]`;
const stridesText = (type) => `(${type.strides.join(", ")})`;
const typeText = (type) => `${shapeText(type)} ${stridesText(type)} ${type.layout}`;
const nodeText = (node) => `${node.name} ${node.op}`;

const code = (...children) => h("code", ...children);
const muted = (...children) => h("span.muted", ...children);
const tag = (text, tone = "plain") => h(`span.tag.${tone}`, text);
const link = (view, id, ...children) => h("a", { href: `#${view}/${id}` }, ...children);
const layoutTag = (type) => (type.layout === "dense" ? muted("dense") : tag(type.layout, "layout"));
const typeLine = (type) =>
  h("span.type", code(shapeText(type)), code(muted(stridesText(type))), layoutTag(type));

const opTitle = (op) => (op.kind === "launch" ? `#${op.position} ${op.word}` : op.word);
const opLink = (op) =>
  link(op.view, op.id, opTitle(op), ["input", "output"].includes(op.kind) && [" ", h("bdi", op.text)]);
const nodeLink = (node) => link("nodes", node.id, h("bdi", node.name));
const kernelLink = (kernel) => link("kernels", kernel.id, kernel.name);

// Exporters name nodes by their path, so the end of a long name says most.
const nodeCell = (nodes) =>
  h(
    "span.path",
    { title: nodes.map((node) => node.name).join("\n") },
    h("bdi", nodes[0]?.name, nodes.length > 1 && muted(` +${nodes.length - 1}`)),
  );

const section = (title, ...children) =>
  children.flat(Infinity).some(Boolean) && h("section", h("h3", title), children);
const lines = (items) =>
  items.length > 0 &&
  h(
    "ul.lines",
    items.map((item) => h("li", item)),
  );
const nodeLines = (nodes) =>
  lines(nodes.map((node) => [nodeLink(node), " ", !node.name.includes(node.op) && muted(node.op)]));
const opLines = (ops) => lines(ops.map((op) => [opLink(op), " ", muted(h("bdi", op.nodes[0]?.name))]));

const facts = (entries) =>
  h(
    "dl",
    entries.filter((entry) => entry?.[1]).map(([term, value]) => h("div", h("dt", term), h("dd", value))),
  );

// A heading that starts with "#" is over numbers.
function table(headings, rows) {
  const cell = (name, n, content) => h(headings[n].startsWith("#") ? `${name}.number` : name, content);
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        headings.map((text, n) => cell("th", n, text.replace("#", ""))),
      ),
    ),
    h(
      "tbody",
      rows.map((row) =>
        h(
          "tr",
          row.map((content, n) => cell("td", n, content)),
        ),
      ),
    ),
  );
}

function meter(share) {
  const bar = h("span");
  bar.style.width = `${100 * share}%`;
  return h("span.meter", bar);
}
