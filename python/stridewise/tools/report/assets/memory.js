// The arena: each buffer is a box, as wide as its life and as high as its size.

const CHART = { left: 68, right: 16, top: 24, bottom: 38 };
const ZOOM_STEP = 2;

const liveBytes = launches.map(() => 0);
for (const { first, last, bytes } of data.buffers) for (let n = first; n <= last; n++) liveBytes[n] += bytes;
const peakBytes = largest(liveBytes, (bytes) => bytes);
const writerOf = (buffer) => launches[buffer.first];
const lifetimeOf = (buffer) => buffer.last - buffer.first + 1;

const WRITERS = { product: "anchor", attention: "layout", reduction: "removed", map: "map", copy: "copy" };
function writerTone(buffer) {
  const launch = writerOf(buffer);
  if (launch.kernel.ops === "attention") return WRITERS.attention;
  if (launch.body.some((op) => op.word === "matmul" || op.word === "conv")) return WRITERS.product;
  return toneOf(launch) === "anchor" ? WRITERS.reduction : toneOf(launch);
}

// At most so many round numbers in a range. Their step is a power of two for bytes, and 1, 2 or 5 tens for launches.
function ticks(low, high, most, inBytes) {
  const rough = Math.max((high - low) / most, 1),
    tens = 10 ** Math.floor(Math.log10(rough));
  const step = inBytes
    ? 2 ** Math.ceil(Math.log2(rough))
    : tens * [1, 2, 5, 10].find((n) => n * tens >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

// The part of 0..whole that is 1/zoom of it, as nearly centred on a point as fits.
function windowAround(centre, whole, zoom) {
  const span = whole / zoom,
    low = Math.min(Math.max(centre - span / 2, 0), whole - span);
  return [low, low + span];
}

function drawArena(view, { clientWidth: width, clientHeight: chartHeight }, zoom) {
  const focus = view.current ?? data.buffers[0];
  const [x0, x1] = windowAround((focus.first + focus.last + 1) / 2, launches.length, zoom.launches);
  const [y0, y1] = windowAround(focus.offset + focus.bytes / 2, data.arena, zoom.offsets);
  const across = width - CHART.left - CHART.right,
    down = chartHeight - CHART.top - CHART.bottom;
  const x = (launch) => ((launch - x0) / (x1 - x0)) * across,
    y = (offset) => down - ((offset - y0) / (y1 - y0)) * down;
  const shown = new Set(view.shown);
  const box = (buffer, classes) => {
    const height = Math.max(y(buffer.offset) - y(buffer.offset + buffer.bytes), 2);
    const { first, last, offset, bytes } = buffer;
    return svg(
      "rect",
      {
        class: classes,
        x: x(first),
        y: y(offset) - height,
        width: x(last + 1) - x(first),
        height,
        onclick: () => {
          view.show(buffer.id);
          view.list.focus();
        },
      },
      svg("title", {}, `${names(buffer.values)}: ${size(bytes)}, launches ${first} to ${last}`),
    );
  };
  const label = (text, at) => svg("text", at, text);
  const offsets = ticks(y0, y1, down / 32, true);
  return svg(
    "svg",
    {
      width,
      height: chartHeight,
      role: "img",
      "aria-label": "Arena offset against launch. The list below has the same buffers.",
    },
    svg(
      "g",
      { transform: `translate(${CHART.left} ${CHART.top})` },
      offsets.map((at) => [
        svg("path", { class: "grid", d: `M0 ${y(at)}H${across}` }),
        label(size(at), { x: -8, y: y(at) + 4, "text-anchor": "end" }),
      ]),
      ticks(x0, x1 - 1, across / 64, false).map((at) =>
        label(String(at), { x: x(at + 0.5), y: down + 16, "text-anchor": "middle" }),
      ),
      label("offset", { x: -8, y: -12, "text-anchor": "end" }),
      label("launch", { x: across / 2, y: down + 32, "text-anchor": "middle" }),
      svg(
        "svg",
        { width: across, height: down },
        data.buffers.map((buffer) =>
          box(buffer, `${writerTone(buffer)}${shown.has(buffer) ? "" : " faded"}`),
        ),
        view.current && box(view.current, "current"),
      ),
    ),
  );
}

function memoryView() {
  const zoom = { launches: 1, offsets: 1 },
    plot = h("div.plot");
  const limits = { launches: launches.length / 4, offsets: data.arena / 1024 };
  const redraw = () => plot.clientWidth && plot.replaceChildren(drawArena(view, plot, zoom));
  const zoomButtons = (axis) =>
    h(
      "span.zoom",
      `Zoom ${axis}`,
      [
        ["−", "out", 1 / ZOOM_STEP],
        ["+", "in", ZOOM_STEP],
      ].map(([sign, way, factor]) =>
        h(
          "button",
          {
            type: "button",
            "aria-label": `Zoom ${way} on ${axis}`,
            onclick() {
              zoom[axis] = Math.max(Math.min(zoom[axis] * factor, limits[axis]), 1);
              redraw();
            },
          },
          sign,
        ),
      ),
    );
  const tones = new Set(data.buffers.map(writerTone));
  const key = h(
    "div.key",
    muted("Written by"),
    Object.entries(WRITERS).map(([text, tone]) => tones.has(tone) && tag(text, tone)),
    zoomButtons("launches"),
    zoomButtons("offsets"),
  );
  const view = new ListView({
    name: "memory",
    title: "Memory",
    items: data.buffers,
    selected: redraw,
    about:
      data.buffers.length > 0 &&
      `The arena is ${size(data.arena)}, for ${size(sum(data.buffers, (buffer) => buffer.bytes))} of buffers. At most ${size(peakBytes)} is live at once, first at launch ${liveBytes.indexOf(peakBytes)}.`,
    empty: "No value passes between kernels, so there is no arena.",
    top: data.buffers.length > 0 && h("figure", plot, key),
    unsorted: "Launch",
    names: (buffer) => [
      ...buffer.values.map((value) => value.name),
      `#${buffer.first}`,
      ...writerOf(buffer).nodes.map((node) => node.name),
    ],
    words: (buffer) =>
      buffer.values.map(({ name, type, producer }) => [
        name,
        typeText(type),
        opTitle(producer),
        producer.nodes.map(nodeText),
      ]),
    columns: [
      { title: "Value", width: "0 0 46px", cell: (buffer) => code(muted(buffer.values[0].name)) },
      {
        title: "Written by",
        width: "3 1 0",
        cell: (buffer) => h(`b.${writerTone(buffer)}`, opTitle(writerOf(buffer))),
      },
      {
        title: "Type",
        width: "0 0 156px",
        from: 600,
        cell: ({ values }) =>
          code(shapeText(values[0].type), values.length > 1 && muted(` +${values.length - 1}`)),
      },
      { title: "Size", ...figureColumn(64, (buffer) => buffer.bytes, size) },
      { title: "Offset", ...figureColumn(76, (buffer) => buffer.offset), from: 780 },
      {
        title: "Launches",
        width: "0 0 76px",
        number: true,
        cell: (buffer) => `${buffer.first}–${buffer.last}`,
      },
      { title: "Lifetime", ...figureColumn(62, lifetimeOf), from: 700 },
      { title: "Node", width: "2 1 0", from: 900, cell: (buffer) => nodeCell(writerOf(buffer).nodes) },
    ],
    details: (buffer) => [
      h("h2", `Buffer of ${size(buffer.bytes)}`),
      facts([
        ["Bytes", `${number(buffer.offset)} to ${number(buffer.offset + buffer.bytes - 1)} of the arena`],
        ["First written", opLink(writerOf(buffer))],
        ["Last read", opLink(launches[buffer.last])],
        ["Lives for", counted(lifetimeOf(buffer), "launch", "launches")],
        [
          "Shared",
          buffer.values.length > 1 && "by parts of a concatenation, or by results stored over their operands",
        ],
      ]),
      section(
        "Holds",
        buffer.values.map((value) => valueCard(value, muted("from "), opLink(value.producer))),
      ),
      section("Read by", opLines(readersOf(buffer.values))),
    ],
  });
  new ResizeObserver(redraw).observe(plot);
  return view;
}
