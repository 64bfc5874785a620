// The graph before and after: a row for each op, with its edges drawn in lanes as for commits. And its nodes.

const LANE_WIDTH = 11;
const MOST_LANES_AT_FULL_WIDTH = 12;

// An op keeps a lane from its own row down to that of its last user.
function assignLanes(ops, connected) {
  const row = new Map(ops.map((op, n) => [op, n]));
  const lanes = [];
  return ops.map((op, n) => {
    const producers = new Set(op.operands.map((value) => value.producer));
    const from = lanes.flatMap((held, lane) => (producers.has(held?.op) ? [lane] : []));
    for (const lane of from) if (lanes[lane].last === n) lanes[lane] = null;
    const through = lanes.flatMap((held, lane) => (held ? [lane] : []));
    const lane = lanes.includes(null) ? lanes.indexOf(null) : lanes.length;
    const last = connected
      ? largest(
          op.results.flatMap((value) => value.users),
          (user) => row.get(user) ?? 0,
        )
      : 0;
    lanes[lane] = last > n ? { op, last } : null;
    return { lane, from, through, continues: last > n, width: lanes.length };
  });
}

function drawLanes(op, { lane, from, through, continues }, pitch, width) {
  const x = (n) => 7 + n * pitch,
    middle = ROW_HEIGHT / 2;
  const edges = [
    ...through.map((n) => `M${x(n)} 0V${ROW_HEIGHT}`),
    ...from.map((n) => `M${x(n)} 0Q${x(n)} ${middle} ${x(lane)} ${middle}`),
    continues ? `M${x(lane)} ${middle}V${ROW_HEIGHT}` : "",
  ];
  return svg(
    "svg",
    { class: "lanes", width, height: ROW_HEIGHT, "aria-hidden": true },
    svg("path", { d: edges.join("") }),
    svg("circle", { class: toneOf(op), cx: x(lane), cy: middle, r: 4 }),
  );
}

function toneOf(op) {
  if (op.kind !== "launch") return op.kind;
  if (op.body.some((inner) => inner.kind === "anchor")) return "anchor";
  return op.body.some((inner) => data.copies[inner.copy]?.fate === "launched") ? "copy" : "map";
}

// An output has no result, and a launch that only checks may have no operand either.
const valueOf = (op) => op.results[0] ?? op.operands[0] ?? op.body.at(-1).results[0];
const names = (values) => values.map((value) => value.name).join(", ");

function valueCard(value, ...more) {
  return h("div.card", h("div", code(value.name), " ", more), typeLine(value.type));
}

function homeOf(value) {
  const { buffer, type } = value;
  return [
    muted(size(type.bytes)),
    buffer && [muted(" at "), link("memory", buffer.id, `arena + ${number(buffer.offset)}`)],
  ];
}

function opDetails(op) {
  const isLaunch = op.kind === "launch";
  const copies = (op.body ?? [op]).filter((part) => "copy" in part).map((part) => data.copies[part.copy]);
  const users = [...new Set(op.results.flatMap((value) => value.users))];
  return [
    h("h2", opTitle(op), " ", op.kind !== op.word && tag(op.kind, toneOf(op))),
    op.text && h("p", code(h("bdi", op.text))),
    isLaunch && h("p", muted("Kernel "), kernelLink(op.kernel)),
    section(
      "Reads",
      op.operands.map((value, n) =>
        valueCard(
          value,
          isLaunch && muted(`${size(op.kernel.reads[n])} `),
          muted("from "),
          opLink(value.producer),
        ),
      ),
    ),
    section(
      "Gives",
      op.results.map((value) => valueCard(value, homeOf(value))),
    ),
    section("Used by", lines(users.map(opLink))),
    users.some((user) => user.kind === "view") && section("Read by", opLines(readersOf(op.results))),
    section("ONNX nodes", nodeLines(op.nodes)),
    op.view === "before" &&
      section("Ends up in", opLines([...new Set(op.nodes.flatMap((node) => node.launches))])),
    section("Copies", lines(copies.map(copyLine))),
    isLaunch && section("Fused ops", op.body.map(bodyLine)),
  ];
}

function bodyLine(op) {
  const call = code(
    `${names(op.results)} = `,
    h(`b.${op.kind}`, op.word),
    ` ${names(op.operands)} `,
    muted(op.text),
  );
  return h("div.statement", call, typeLine(op.results[0].type));
}

function graphView(graph, title, about) {
  let lanes, pitch, width;
  const edges = { title: "", cell: (op, row) => drawLanes(op, lanes[row], pitch, width), width: "none" };
  const words = (op) => [
    opTitle(op),
    op.kind,
    op.text,
    op.kernel?.name ?? "",
    op.nodes.map(nodeText),
    (op.body ?? []).map((inner) => inner.word),
    op.results.map((value) => [value.name, typeText(value.type)]),
    typeText(valueOf(op).type),
  ];
  return new ListView({
    name: graph.name,
    title,
    about,
    items: graph.ops,
    words,
    names: (op) => [
      op.text,
      ...op.results.map((value) => value.name),
      ...(op.kind === "launch" ? [`#${op.position}`, op.kernel.name] : []),
      ...op.nodes.map((node) => node.name),
    ],
    details: opDetails,
    choices: {
      "No constants": (op) => op.kind !== "constant",
      Everything: () => true,
      "Not dense": (op) =>
        op.kind !== "constant" && op.results.some((value) => value.type.layout !== "dense"),
    },
    arranged(view) {
      // Between scattered rows, edges would suggest links that are not there.
      lanes = assignLanes(view.shown, !query.terms.length && view.settings.choice !== "Not dense");
      const count = largest(lanes, (row) => row.width);
      pitch = LANE_WIDTH * Math.min(MOST_LANES_AT_FULL_WIDTH / count, 1);
      width = Math.ceil(14 + (count - 1) * pitch);
      edges.width = `0 0 ${width}px`;
    },
    columns: [
      edges,
      { title: "Value", width: "0 0 46px", from: 480, cell: (op) => code(muted(op.results[0]?.name)) },
      {
        title: "Op",
        width: graph.name === "after" ? "5 1 0" : "3 1 0",
        cell: (op) => [h(`b.${toneOf(op)}`, opTitle(op)), " ", muted(h("bdi", op.text))],
      },
      { title: "Type", width: "0 0 148px", cell: (op) => code(shapeText(valueOf(op).type)) },
      {
        title: "Strides",
        width: "0 0 180px",
        from: 860,
        cell: (op) => code(muted(stridesText(valueOf(op).type))),
      },
      { title: "Layout", width: "0 0 96px", from: 700, cell: (op) => layoutTag(valueOf(op).type) },
      { title: "Node", width: "3 1 0", from: 560, cell: (op) => nodeCell(op.nodes) },
    ],
  });
}

const NODE_FATES = {
  computed: ["anchor", () => "A kernel computes it."],
  merged: [
    "map",
    (node) => `The pass ${node.erasedBy} merged it with another node, whose kernel does the work.`,
  ],
  view: ["plain", () => "It moves no data: kernels reach the elements where they lie."],
  constant: ["plain", () => "It depends on no input, so it is evaluated when compiling."],
  removed: ["removed", (node) => `The pass ${node.erasedBy} left nothing of it to compute.`],
};
const nodeTag = (node) => tag(node.fate, NODE_FATES[node.fate][0]);

const nodesView = () =>
  new ListView({
    name: "nodes",
    title: "Nodes",
    items: data.nodes,
    about: "What became of each ONNX node. Those that left no op, such as shape arithmetic, are not listed.",
    empty: "The ops of this model name no ONNX nodes.",
    choices: {
      All: () => true,
      ...Object.fromEntries(Object.keys(NODE_FATES).map((fate) => [fate, (node) => node.fate === fate])),
    },
    words: (node) => [
      nodeText(node),
      node.fate,
      node.launches.map((launch) => [opTitle(launch), launch.kernel.name]),
      node.before.filter((op) => op.kind !== "constant").map((op) => typeText(valueOf(op).type)),
    ],
    names: (node) => [node.name],
    columns: [
      { title: "Node", width: "3 1 0", cell: (node) => nodeCell([node]) },
      { title: "Operator", width: "0 1 150px", from: 480, cell: (node) => node.op },
      { title: "Fate", width: "0 0 84px", cell: nodeTag },
      { title: "Launches", width: "3 1 0", from: 640, cell: (node) => node.launches.map(opTitle).join(", ") },
    ],
    details: (node) => [
      h("h2", h("bdi", node.name)),
      h("p", tag(node.op), " ", nodeTag(node), " ", NODE_FATES[node.fate][1](node)),
      section("Launches", opLines(node.launches)),
      section("Kernels", lines([...new Set(node.launches.map((launch) => launch.kernel))].map(kernelLink))),
      section("Copies", lines(node.copies.map(copyLine))),
      section(
        "Imported as",
        node.before.map((op) => valueCard(valueOf(op), opLink(op))),
      ),
    ],
  });
