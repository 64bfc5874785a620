// Every copy that the model had or a pass made, and what became of it.

// The costliest first.
const COPY_FATES = {
  launched: { label: "kept, launched", tone: "copy", meaning: "Kept, in a launch that only copies." },
  fused: {
    label: "kept, fused",
    tone: "anchor",
    meaning: "Kept, inside a kernel that also computes, so it has no launch of its own.",
  },
  removed: { label: "removed", tone: "removed", meaning: "Removed: no data is moved." },
  "compile time": {
    label: "compile time",
    tone: "plain",
    meaning: "Made when compiling, so it costs nothing at run time.",
  },
};
const copyTag = (copy) => tag(COPY_FATES[copy.fate].label, COPY_FATES[copy.fate].tone);
const copyLine = (copy) => [copyTag(copy), " ", link("copies", copy.id, copy.reason)];
const copyNodes = (copy) => copy.nodes.map((id) => data.nodes[id]);
const copyBytes = (copy) => data.types[copy.result].bytes;

const copiesView = () =>
  new ListView({
    name: "copies",
    title: "Copies",
    items: data.copies,
    about: "Each copy that the model had or a pass made, with the reason that it went or stayed.",
    empty: "This model never needed a copy.",
    choices: {
      All: () => true,
      ...Object.fromEntries(
        Object.entries(COPY_FATES).map(([fate, { label }]) => [label, (copy) => copy.fate === fate]),
      ),
    },
    names: (copy) => copyNodes(copy).map((node) => node.name),
    words: (copy) => [
      COPY_FATES[copy.fate].label,
      copy.reason,
      copy.madeBy,
      copy.removedBy,
      copyNodes(copy).map(nodeText),
      typeText(data.types[copy.source]),
      typeText(data.types[copy.result]),
    ],
    columns: [
      {
        title: "Fate",
        width: "0 0 104px",
        cell: copyTag,
        measure: (copy) => -Object.keys(COPY_FATES).indexOf(copy.fate),
      },
      { title: "Node", width: "2 1 0", cell: (copy) => nodeCell(copyNodes(copy)) },
      { title: "Size", ...figureColumn(64, copyBytes, size) },
      { title: "Why", width: "4 1 0", from: 560, cell: (copy) => copy.reason },
    ],
    details: (copy) => [
      h("h2", `Copy of ${size(copyBytes(copy))} `, copyTag(copy)),
      h("p", COPY_FATES[copy.fate].meaning),
      section("Why", h("p.reason", copy.reason)),
      section(
        "Passes",
        facts([
          ["Made by", copy.madeBy ?? "the imported graph"],
          ["Removed by", copy.removedBy],
        ]),
      ),
      section("From", h("div.card", typeLine(data.types[copy.source]))),
      section("To", h("div.card", typeLine(data.types[copy.result]))),
      section("ONNX nodes", nodeLines(copyNodes(copy))),
      section(
        "In the graph before",
        lines(copy.before.map((op) => [opLink(op), " ", code(muted(names(op.results)))])),
      ),
      section("In the graph after", lines(copy.after.map(opLink))),
    ],
  });
