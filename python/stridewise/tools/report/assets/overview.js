// The first page: the totals, and a way into each view.

const BUSIEST_KERNELS = 8;
const KEYS = [
  ["/", "search"],
  ["1–7", "views"],
  ["↑ ↓", "rows"],
  ["Enter", "details"],
  ["Esc", "back to the list, then end the search"],
];

function overview() {
  const tile = (view, figure, label, note) =>
    h("a.tile", { href: `#${view}` }, h("span", label), h("strong", figure), muted(note));
  const panel = (title, ...children) => h("section.panel", h("h2", title), children);
  const fated = (fate) => data.copies.filter((copy) => copy.fate === fate);
  const ends = data.after.ops.filter((op) => op.kind === "input" || op.kind === "output");
  const work = sum(data.kernels, totalFlops);
  const busiest = data.kernels
    .filter(runsOf)
    .sort((a, b) => totalFlops(b) - totalFlops(a))
    .slice(0, BUSIEST_KERNELS);
  const settings = Object.entries({ target: data.target, ...data.settings });
  const step = (census, n) => {
    const figure = (key) =>
      n && census[key] === data.passes[n - 1][key] ? muted(number(census[key])) : h("b", number(census[key]));
    return [
      census.after ? code(census.after) : "as imported",
      figure("ops"),
      figure("copies"),
      census.launches > 0 && figure("launches"),
    ];
  };
  return h(
    "div.overview",
    h(
      "div.tiles",
      tile(
        "before",
        number(data.passes[0].ops),
        "Ops before fusion",
        `from ${counted(data.nodes.length, "ONNX node")}`,
      ),
      tile(
        "after",
        number(launches.length),
        "Launches",
        `of ${counted(data.kernels.length, "distinct kernel")}`,
      ),
      tile(
        "copies",
        number(fated("removed").length),
        "Copies removed",
        `kept: ${fated("fused").length} fused, ${fated("launched").length} launched`,
      ),
      tile("memory", size(data.arena), "Arena", `and ${size(data.weights)} of weights`),
      tile("kernels", flops(work), "FLOPs", "in one run"),
    ),
    h(
      "div.columns",
      h(
        "div",
        data.dims.length > 0 &&
          panel(
            "Sizes that change",
            facts(data.dims.map(([name, range]) => [h("bdi", name), code(range)])),
            lines(
              data.requirements.map(([that, reason]) => ["Needs ", code(that), muted(`, or else ${reason}`)]),
            ),
            h("p.muted", "Bytes, FLOPs and the arena are shown at the usual sizes."),
          ),
        panel(
          "Inputs and outputs",
          table(
            ["", "Name", "Type, strides and layout"],
            ends.map((op) => [
              muted(op.kind),
              link("after", op.id, h("bdi", op.text)),
              typeLine(valueOf(op).type),
            ]),
          ),
        ),
        work > 0 &&
          panel(
            "Kernels with the most arithmetic",
            table(
              ["Kernel", "#Launches", "#Total FLOPs", "Share"],
              busiest.map((kernel) => [
                [link("kernels", kernel.id, kernelTitle(kernel)), " ", muted(kernelTraits(kernel))],
                runsOf(kernel),
                flops(totalFlops(kernel)),
                meter(totalFlops(kernel) / work),
              ]),
            ),
          ),
      ),
      h(
        "div",
        panel(
          "Run-time work after each pass",
          table(["Pass", "#Ops", "#Copies", "#Launches"], data.passes.map(step)),
          data.settings.precision && h("p.muted", "Narrowing adds casts, which run inside the kernels."),
        ),
        panel("Compiled with", facts(settings.map(([name, value]) => [name, code(value)]))),
      ),
    ),
    h(
      "p.keys",
      KEYS.map(([key, action]) => h("span", h("kbd", key), " ", action)),
    ),
  );
}
