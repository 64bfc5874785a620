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
const bytesRead = (kernel) => sum(kernel.reads, (bytes) => bytes);

// A name has only ops and a digest, so the sizes say which of the many kernels with those ops this is.
function sizesOf({ launches: [launch] }) {
  const product = launch.body.find((op) => op.word === "conv" || op.word === "matmul");
  if (!product) return launch.results[0]?.type.shape.join("×") ?? "";
  const [[input, weight], [result]] = [product.operands, product.results].map((values) =>
    values.map((value) => value.type.shape),
  );
  if (product.word === "matmul") return `${input.join("×")} → ${result.at(-1)}`;
  return `${weight.slice(2).join("×")}, ${input[1]} → ${result.slice(1).join("×")}`;
}

// No two kernels have the same first launch and variant.
const kernelTitle = (kernel) => `#${kernel.launches[0].position} ${kernel.ops}`;
const kernelTraits = (kernel) => [kernel.variant, sizesOf(kernel)].filter(Boolean).join(", ");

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
    [
      "Grid",
      `${typeof kernel.blocks === "number" ? number(kernel.blocks) : kernel.blocks} × ${kernel.threads} threads`,
    ],
    [SHARED_MEMORY, size(kernel.shared)],
    [
      "Registers",
      isAmd ? `${kernel.registers} vector, ${kernel.scalarRegisters} scalar` : "the driver assigns them",
    ],
    ["Scratch", isAmd && `${size(kernel.scratch)}, ${counted(kernel.spills, "spill")}`],
    ["Occupancy", isAmd && `${counted(kernel.occupancy, "wave")} per SIMD`],
    ["FLOPs", number(kernel.flops)],
    ["Reads", size(bytesRead(kernel))],
    ["Writes", size(kernel.writes)],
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
  const registers = (kernel) => (kernel.spills ? tag(String(kernel.registers), "copy") : kernel.registers);
  return new ListView({
    name: "kernels",
    title: "Kernels",
    items: data.kernels,
    details: kernelDetails,
    about: `Equal launches share a kernel, which has the first one's number. FLOPs and bytes are for one launch${data.dims.length ? ", at the usual sizes" : ""}.`,
    empty: "The outputs are views of the inputs, so nothing is launched.",
    unsorted: "First launch",
    words: (kernel) => [
      kernel.name,
      kernelTraits(kernel),
      kernel.launches.map(opTitle),
      kernel.launches.map((launch) => launch.nodes.map(nodeText)),
      kernel.launches[0].body.map((op) => op.word),
      kernel.launches[0].results.map((value) => typeText(value.type)),
    ],
    names: (kernel) => [
      kernel.name,
      kernel.ops,
      ...kernel.launches.flatMap((launch) => [
        `#${launch.position}`,
        ...launch.nodes.map((node) => node.name),
      ]),
    ],
    columns: [
      {
        title: "Kernel",
        width: "1 1 0",
        cell: (kernel) =>
          h(
            "span.label",
            h(`b.${toneOf(kernel.launches[0])}`, kernelTitle(kernel)),
            " ",
            muted(kernelTraits(kernel)),
          ),
      },
      { title: "Launches", ...figureColumn(66, runsOf), from: 540 },
      { title: "FLOPs", ...figureColumn(52, (kernel) => kernel.flops, flops), from: 800 },
      { title: "Total FLOPs", ...figureColumn(80, totalFlops, flops), from: 440 },
      { title: "Bytes", ...figureColumn(60, (kernel) => bytesRead(kernel) + kernel.writes, size), from: 620 },
      { title: SHARED_MEMORY, ...figureColumn(60, (kernel) => kernel.shared, size), from: 740 },
      isAmd
        ? { title: "VGPRs", ...figureColumn(52, (kernel) => kernel.registers), cell: registers, from: 680 }
        : { title: "Threads", ...figureColumn(60, (kernel) => kernel.threads), from: 680 },
    ],
  });
}
