// What shrink, triage and tune have found.

function shrinkSection({ shrink }) {
  return section("shrink", "Ingredients", el("p", {}, shrink.summary),
    shrink.needed.length > 0 && table(["needed", "without it, or with less, the case"], shrink.needed.map(({ name, without }) => [name, without])),
    shrink.script_note && el("p", {}, shrink.script_note), shrink.script && el("pre", { class: "command" }, shrink.script));
}

const healths = ["untested", "sound", "doubtful", "slow", "corrupt", "dead"];
const healthColours = { untested: "idle", sound: "good", doubtful: "known", slow: "second", corrupt: "third", dead: "bad" };
const healthColour = (health) => `var(--${healthColours[health]})`;
const worstHealth = (items) => healths[extent(items.map(({ health }) => healths.indexOf(health)))[1]];

// Hosts on a circle, or the ranks of a single host. The links of one health are one path.
function clusterPicture({ devices, links }) {
  const byRank = devices[0].host === devices.at(-1).host;
  const nameOf = (device) => (byRank ? `rank ${device.rank}` : device.host);
  const places = [...groupBy(devices, nameOf)].map(([name, own], index, all) => {
    const angle = 2 * Math.PI * (index / all.length - 0.25);
    return { name, health: worstHealth(own), at: (radius) => [260 + radius * Math.cos(angle), 180 + radius * Math.sin(angle)] };
  });
  const byName = new Map(places.map((place) => [place.name, place]));
  const ends = (link) => [link.from, link.to].map((rank) => byName.get(nameOf(devices[rank])));
  const lines = healths.map((health) => shape("path", {
    fill: "none", stroke: healthColour(health), "stroke-width": health === "sound" ? 1 : 2.5, "stroke-opacity": health === "sound" ? Math.min(0.4, 8 / places.length) : 1,
    d: [...new Set(links.filter((link) => link.health === health).map((link) => `M${ends(link).map((place) => place.at(150)).join("L")}`))].join(""),
  }));
  const dots = places.map(({ name, health, at }) => {
    const [[cx, cy], [x, y]] = [at(150), at(166)];
    const stands = places.length <= 40 || health !== "sound";
    return [
      shape("circle", { cx, cy, r: stands ? 7 : 1.5, fill: healthColour(health) }, shape("title", {}, `${name}: ${health}`)),
      stands && shape("text", { x, y: y + 4, "text-anchor": Math.abs(x - 260) < 12 ? "middle" : x > 260 ? "start" : "end" }, name),
    ];
  });
  return [
    el("div", { class: "legend" }, healths.map((health) => el("span", {}, el("i", { style: `background:${healthColour(health)}` }), health))),
    shape("svg", { viewBox: "0 0 520 360", role: "img", "aria-label": "Hosts and links" }, lines, dots),
  ];
}

function triageSection({ triage }) {
  const worstFirst = (items) => [...items].sort((a, b) => healths.indexOf(b.health) - healths.indexOf(a.health));
  const named = (rank) => `${rank} (${triage.devices[rank].host})`;
  const devices = (some) => table([">rank", "host", "device", "health", ">step", ">CPU time", "bits"], some.map((one) =>
    [String(one.rank), one.host, one.device, one.health, seconds(one.step_seconds), seconds(one.cpu_seconds), one.digest?.slice(0, 8) ?? "–"]));
  const links = (some) => table(["from", "to", "health", ">a second"], some.map((one) => [named(one.from), named(one.to), one.health, bytes(one.bytes_per_second)]));
  return section("triage", "Hosts and links", triage.exclude.length > 0 && [el("p", {}, "For Slurm:"), el("pre", { class: "command" }, triage.exclude_line)],
    el("div", { class: "panels" },
      panel("cluster", `${triage.links.length} links, in ${triage.rounds} rounds`, clusterPicture(triage)),
      panel("devices", "Devices, the worst first", gradually(worstFirst(triage.devices), 50, devices)),
      triage.links.length > 0 && panel("links", "Links, the worst first", gradually(worstFirst(triage.links), 50, links))));
}

function tradeChart(layouts) {
  const points = layouts.map((one, index) => ({
    number: index + 1, kind: one.dropped ? 2 : known(one.step_seconds) ? 0 : 1, layout: one.layout,
    memory: one.peak_memory_bytes ?? one.predicted_memory_bytes, step: one.step_seconds ?? one.predicted_seconds,
  }));
  const across = ticksOf(...extent(points.map(({ memory }) => memory)));
  const slot = (memory) => ((memory - across[0]) / (across.at(-1) - across[0])) * (across.length - 1);
  const series = [{ name: "timed", colour: colours[0] }, { name: "predicted", colour: "var(--idle)" }, { name: "ruled out", colour: "var(--bad)" }];
  return chart({
    slots: across.length, name: (index) => bytes(across[index]), across: "a rank's peak memory", series, format: seconds,
    range: extent(points.map(({ step }) => step)), readout: () => "A step's time. The numbers are rows of the table.",
    draw: (x, y) => points.map(({ number, kind, layout, memory, step }) => [
      shape("circle", { cx: x(slot(memory)), cy: y(step), r: 4, fill: series[kind].colour }, shape("title", {}, layout)),
      shape("text", { x: x(slot(memory)) + 6, y: y(step) + 4 }, String(number)),
    ]),
  });
}

const brokenAt = (places, text) => text.split(places).map((part) => el("span", { class: "unbroken" }, part));

function tuneSection({ tune }) {
  const [headings, ...rows] = tune.table;
  const aligned = headings.map((heading, index) => (index > 0 && heading ? `>${heading}` : heading));
  return section("tune", "Layouts by speed and memory", el("p", {}, tune.summary),
    rows.length > 0 && [table([">", ...aligned], rows.map(([layout, ...rest], index) => [String(index + 1), brokenAt(/(?<=,)/, layout), ...rest])), el("div", { class: "panels" },
      panel("trade", "Speed against memory", tradeChart(tune.layouts)),
      tune.frameworks.length > 0 && panel("flags", "The choice in other frameworks", tune.frameworks.map(({ framework, flags, notes }) =>
        [el("p", {}, el("strong", {}, framework), " ", notes.join(" ")), flags && el("pre", { class: "command" }, brokenAt(/(?<= )(?=--)/, flags))])))]);
}

const answerSection = (c) => (c?.shrink ? shrinkSection(c) : c?.triage ? triageSection(c) : c?.tune ? tuneSection(c) : null);
