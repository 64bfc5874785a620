// The report's data, with the links that run the other way added.

const data = JSON.parse(document.getElementById("data").textContent);

for (const table of [data.nodes, data.copies, data.kernels, data.buffers]) {
  table.forEach((item, id) => Object.assign(item, { id }));
}
for (const item of [...data.nodes, ...data.copies]) Object.assign(item, { before: [], after: [] });
for (const kernel of data.kernels) {
  const [ops, variant] = kernel.name.split(/_[0-9a-f]{12}(?:_|$)/);
  Object.assign(kernel, { launches: [], ops, variant, stem: variant ? `${ops}_${variant}` : ops });
}
for (const node of data.nodes) node.copies = [];
for (const copy of data.copies) for (const node of copy.nodes) data.nodes[node].copies.push(copy);

for (const name of ["before", "after"]) {
  const graph = Object.assign(data[name], { name });
  for (const value of graph.values) Object.assign(value, { users: [], type: data.types[value.type] });
  const resolve = (op) => {
    op.operands = op.operands.map((id) => graph.values[id]);
    op.results = op.results.map((id) => graph.values[id]);
    op.nodes = op.nodes.map((id) => data.nodes[id]);
  };
  graph.ops.forEach((op, id) => {
    resolve(Object.assign(op, { id, view: name }));
    op.body?.forEach(resolve);
    for (const value of op.results) value.producer = op;
    for (const value of new Set(op.operands)) value.users.push(op);
    for (const node of op.nodes) node[name].push(op);
    for (const part of op.body ?? [op]) data.copies[part.copy]?.[name].push(op);
  });
}

const launches = data.after.ops.filter((op) => op.kind === "launch");
launches.forEach((launch, position) => {
  Object.assign(launch, {
    position,
    kernel: data.kernels[launch.kernel],
    word: data.kernels[launch.kernel].stem,
  });
  launch.variants = launch.variants.map((id) => data.kernels[id]);
  for (const kernel of launch.variants) kernel.launches.push(launch);
  launch.nodes = new Set();
});
for (const node of data.nodes) {
  node.launches = node.launches.map((position) => launches[position]);
  for (const launch of node.launches) launch.nodes.add(node);
}
for (const launch of launches) {
  // The node that says most about a launch comes first.
  const anchor = launch.body.find((op) => op.kind === "anchor") ?? launch.body.at(-1);
  launch.nodes = [...new Set([...anchor.nodes, ...launch.nodes])];
}
for (const buffer of data.buffers) {
  buffer.values = buffer.values.map((id) => data.after.values[id]);
  for (const value of buffer.values) value.buffer = buffer;
}

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const largest = (items, measure) => items.reduce((most, item) => Math.max(most, measure(item)), 0);

// The ops that take these values' elements. A view only passes them on.
function readersOf(values) {
  const reached = new Set(values.flatMap((value) => value.users));
  for (const op of reached) {
    if (op.kind === "view") for (const user of op.results[0].users) reached.add(user);
  }
  return [...reached].filter((op) => op.kind !== "view").sort((a, b) => a.id - b.id);
}
