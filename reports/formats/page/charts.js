// Each series is one SVG path, so a thousand ranks or steps cost no more elements than two.

const frame = { width: 520, height: 210, left: 62, right: 14, top: 8, bottom: 36 };
const colours = ["first", "second", "third", "fourth"].map((name) => `var(--${name})`);

function extent(values) {
  const finite = values.filter(known);
  return [finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity)];
}

function ticksOf(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.floor(low / step + 1e-9);
  const steps = Math.max(Math.ceil(high / step - 1e-9) - first, 1);
  return Array.from({ length: steps + 1 }, (_, i) => (first + i) * step);
}

// `slots` places along x, named by `name`; `draw` gets the two scales; `readout` says what is in a slot.
function chart({ slots, name, across, range, format, series, draw, readout, most = 12 }) {
  const { width, height, left, right, top, bottom } = frame;
  const ticks = ticksOf(...range);
  const x = (slot) => left + ((slot + 0.5) / slots) * (width - left - right);
  const y = (value) => height - bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (height - top - bottom);
  const named = slots <= most ? [...Array(slots).keys()] : ticksOf(0, slots - 1, 1).filter((slot) => slot < slots);
  const line = el("p", { class: "readout faint" }, readout(slots - 1));
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * width - left) / (width - left - right);
    line.textContent = readout(Math.min(Math.max(Math.floor(share * slots), 0), slots - 1));
  };
  return [
    el("div", { class: "legend" }, series.map((one) => el("span", {}, el("i", { style: `background:${one.colour}` }), one.name))),
    shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `By ${across}`, onpointermove: point },
      ticks.map((tick) => [
        shape("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
        shape("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
      ]),
      named.map((slot) => shape("text", { x: x(slot), y: height - bottom + 15, "text-anchor": "middle" }, String(name(slot)))),
      shape("text", { x: (left + width - right) / 2, y: height - 4, "text-anchor": "middle" }, across),
      draw(x, y)),
    line,
  ];
}

const valuesAt = (series, slot, format) => series.map((one) => `${one.name} ${format(one.values[slot])}`).join(", ");

// `joined` draws across slots in which a series has no value. Each of `marks` is a line down some slots.
function lineChart({ series, names, across, format, from, joined, readout, marks = [], most }) {
  const [least, high] = extent(series.flatMap((one) => one.values));
  // A flat line's axis would otherwise blow rounding up to the whole height.
  const low = Math.min(least, high - 0.01 * Math.abs(high));
  const drawMarks = (x) => marks.map(({ slots, colour }) =>
    shape("path", { class: "step", d: slots.map((slot) => `M${x(slot)} ${frame.top}V${frame.height - frame.bottom}`).join(""), stroke: colour, "stroke-width": 1.5 }));
  const drawLines = (x, y) => series.map(({ values, colour, dashed }) => {
    const points = values.flatMap((value, slot) => (known(value) ? [{ slot, at: `${x(slot)} ${y(value)}` }] : []));
    const path = points.map(({ slot, at }, i) => (i > 0 && (joined || points[i - 1].slot === slot - 1) ? "L" : "M") + at);
    const pen = { fill: "none", stroke: colour, "stroke-linecap": "round" };
    return [
      shape("path", { ...pen, d: path.join(""), "stroke-width": points.length > 100 && !dashed ? 1 : 2, "stroke-dasharray": dashed ? "5 6" : undefined }),
      points.length <= 40 && shape("path", { ...pen, d: points.map(({ at }) => `M${at}h0`).join(""), "stroke-width": dashed ? 4 : 8 }),
    ];
  });
  return chart({
    slots: names.length, name: (slot) => names[slot], across, range: [from ?? low, high], format, most,
    series: [...series, ...marks], draw: (x, y) => [...drawMarks(x), ...drawLines(x, y)],
    readout: readout ?? ((slot) => `${across} ${names[slot]}: ${valuesAt(series, slot, format)}`),
  });
}

// Stacks the series in a bar for each rank. `mark` is a further series, drawn as a line across each bar.
function rankChart({ ranks, series, mark, format }) {
  const totals = ranks.map((_, slot) => series.reduce((sum, one) => sum + (one.values[slot] ?? 0), 0));
  const all = mark ? [...series, mark] : series;
  const draw = (x, y) => {
    const half = Math.min((x(1) - x(0)) * (ranks.length > 100 ? 0.5 : 0.38), 36);
    const below = ranks.map(() => 0);
    const bars = series.map(({ values, colour }) => shape("path", {
      fill: colour,
      d: values.map((value, slot) => `M${x(slot) - half} ${y(below[slot])}V${y((below[slot] += value ?? 0))}h${2 * half}V${y(below[slot] - (value ?? 0))}z`).join(""),
    }));
    const marks = mark?.values.map((value, slot) => (known(value) ? `M${x(slot) - 1.15 * half} ${y(value)}h${2.3 * half}` : ""));
    return [bars, marks && shape("path", { d: marks.join(""), stroke: mark.colour, "stroke-width": 2 })];
  };
  return chart({
    slots: ranks.length, name: (slot) => ranks[slot].rank, across: "rank", format, series: all, draw,
    range: [0, extent([...totals, ...(mark?.values ?? [])])[1]],
    readout: (slot) => `rank ${ranks[slot].rank} on ${ranks[slot].host}: ${valuesAt(all, slot, format)}`,
  });
}
