// Each distinct kernel: its resources, its launches and its assembly.

const isAmd = data.target.startsWith("gfx");
const SHARED_MEMORY = isAmd ? "LDS" : "Shared";
// The browser lays out only the blocks of lines that are in sight.
const LINES_IN_A_BLOCK = 200;
const LINE_TONES = [
  ["muted", /^\s*(;|\/\/|\.(?!LBB))/],
  ["label", /^\S+:/],
  ["anchor", /^\s*(v_mfma|v_wmma|mma\.|wgmma\.)/],
  ["copy", /^\s*((global|buffer|flat|scratch)_|(ld|st)\.global|cp\.async)/],
  ["map", /^\s*(ds_|(ld|st)\.shared|(ld|st)matrix)/],
];
// At the usual sizes, a launch runs only one of its variants.
const runsOf = (kernel) => kernel.launches.filter((launch) => launch.kernel === kernel).length;
const totalFlops = (kernel) => kernel.flops * runsOf(kernel);

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function assemblyBlock(numbered) {
  return h(
    "div.block",
    numbered.map(([line, n]) => {
      const tone = LINE_TONES.find(([, start]) => start.test(line))?.[0] ?? "plain";
      return h(`div.${tone}`, { "data-line": n + 1 }, line);
    }),
  );
}

function assemblyViewer(kernel) {
  const listing = h("div.assembly", { tabindex: 0, role: "region", "aria-label": "Assembly" }),
    count = muted();
  const filter = h("input", {
    type: "search",
    placeholder: "Only lines with…",
    "aria-label": "Filter the assembly",
  });
  unpack(kernel.assembly).then((text) => {
    // Holding an arrow key passes many kernels.
    if (!listing.isConnected) return;
    const all = text
      .trimEnd()
      .split("\n")
      .map((line, n) => [line, n]);
    const draw = () => {
      const found = all.filter(([line]) => line.includes(filter.value));
      const blocks = Array.from({ length: Math.ceil(found.length / LINES_IN_A_BLOCK) }, (_, n) =>
        assemblyBlock(found.slice(n * LINES_IN_A_BLOCK, (n + 1) * LINES_IN_A_BLOCK)),
      );
      listing.replaceChildren(...blocks);
      count.textContent = (filter.value ? `${number(found.length)} of ` : "") + counted(all.length, "line");
    };
    filter.addEventListener("input", draw);
    draw();
  });
  const key = [tag("matrix", "anchor"), tag("global", "copy"), tag(SHARED_MEMORY, "map")];
  return [h("div.key", filter, count, key), listing];
}

function kernelDetails(kernel) {
  const [launch] = kernel.launches;
  const resources = facts([
    ["Grid", `${typeof kernel.blocks === "number" ? number(kernel.blocks) : kernel.blocks} × ${kernel.threads} threads`],
    [SHARED_MEMORY, size(kernel.shared)],
    [
      "Registers",
      isAmd ? `${kernel.registers} vector, ${kernel.scalarRegisters} scalar` : "the driver assigns them",
    ],
    ["Scratch", isAmd && `${size(kernel.scratch)}, ${counted(kernel.spills, "spill")}`],
    ["Occupancy", isAmd && `${counted(kernel.occupancy, "wave")} per SIMD`],
    ["FLOPs", number(kernel.flops)],
    ["Reads", size(bytesOf(launch.operands))],
    ["Writes", size(bytesOf(launch.results))],
  ]);
  resources.classList.add("paired");
  const mix = Object.entries(kernel.mainLoop ?? {});
  const nodesBehind = (each) => [link("after", each.id, h("b", `#${each.position}`)), nodeLines(each.nodes)];
  const fold = (title, content) => h("details", h("summary", title), content);
  return [
    h("h2", kernel.name),
    resources,
    kernel.serves &&
      section(
        "Variants, of which a run takes the first that serves its sizes",
        lines(launch.variants.map((each) => [kernelLink(each), " ", code(muted(each.serves))])),
      ),
    section("Launches, and their ONNX nodes", h("div.launches", lines(kernel.launches.map(nodesBehind)))),
    fold(counted(launch.body.length, "fused op"), launch.body.map(bodyLine)),
    mix.length > 0 && fold("Instructions in the main loop", facts(mix)),
    section(isAmd ? "Assembly" : "PTX", assemblyViewer(kernel)),
  ];
}

function kernelsView() {
  const figure = (title, width, cell, wide = false) => ({
    title,
    width: `0 0 ${width}px`,
    number: true,
    cell,
    wide,
  });
  return new ListView({
    name: "kernels",
    title: "Kernels",
    items: data.kernels,
    details: kernelDetails,
    about: `Equal launches share a kernel. Figures are for one launch${data.dims.length ? ", at the usual sizes" : ""}.`,
    empty: "The outputs are views of the inputs, so nothing is launched.",
    orders: {
      "First launch": null,
      "FLOPs in all": totalFlops,
      Launches: runsOf,
      [SHARED_MEMORY]: (kernel) => kernel.shared,
      ...(isAmd && { Registers: (kernel) => kernel.registers }),
    },
    words: (kernel) => [
      kernel.name,
      kernel.launches.map((launch) => launch.nodes.map(nodeText)),
      kernel.launches[0].body.map((op) => op.word),
    ],
    columns: [
      {
        title: "Kernel",
        width: "1 1 0",
        cell: (kernel) => h(`b.${toneOf(kernel.launches[0])}`, kernel.stem),
      },
      {
        title: "Result",
        width: "0 0 132px",
        wide: true,
        cell: (kernel) => code(shapeText(kernel.launches[0].results[0].type)),
      },
      figure("Runs", 34, (kernel) => number(runsOf(kernel))),
      figure("FLOPs", 52, (kernel) => flops(kernel.flops)),
      figure(SHARED_MEMORY, 60, (kernel) => size(kernel.shared)),
      isAmd
        ? figure("VGPRs", 44, (kernel) =>
            kernel.spills ? tag(String(kernel.registers), "copy") : kernel.registers,
          )
        : figure("Threads", 56, (kernel) => kernel.threads),
    ],
  });
}
