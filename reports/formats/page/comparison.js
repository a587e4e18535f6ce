// The page of a comparison.

const regressed = (c) => c.findings.some((finding) => !finding.warning);

const comparedFigures = [
  { name: "tokens/s", key: "tokens_per_second", format: count, change: "speed", better: "faster", worse: "slower" },
  { name: "memory", key: "peak_memory_bytes", format: bytes, change: "memory", better: "less", worse: "more" },
  { name: "busy", key: "device_utilisation", format: percent },
  { name: "J/token", key: "joules_per_token", format: digits, change: "energy", better: "less", worse: "more" },
];

function changeCell(change, { better, worse }) {
  if (!change) return "";
  const [word, tone] = { same: ["same"], noisy: ["too noisy", "known"], better: [better, "good"], worse: [worse, "bad"] }[change.trend];
  const size = Math.round(100 * (change.ratio - 1));
  return el("span", { class: tone }, size === 0 && change.margin < 0.015 ? word : `${size > 0 ? "+" : ""}${size}%${change.margin < 0.005 ? "" : ` ±${percent(change.margin)}`} ${word}`);
}

// A run that trained something else has no figure to set beside the others.
const figureIn = (c, side, key) => (side && side.workload === (c.runs.at(-1) ?? c.baseline ?? side).workload ? side[key] : null);

function comparedCaseView(c, comparison, figures) {
  const { runs } = comparison;
  const panels = figures.map(({ name, key, format, change, ...words }) => {
    const title = [name, " ", changeCell(c[change], words)];
    const level = figureIn(c, c.baseline, key);
    const track = c.history.find(({ figure }) => figure === change);
    if (track) return panel(`track-${change}`, title, trackChart(comparison, track, { name, format, level, change: c[change] }));
    const values = c.runs.map((side) => figureIn(c, side, key));
    const series = [{ name, colour: colours[0], values }];
    if (known(level)) series.push({ name: "baseline", colour: colours[1], dashed: true, values: values.map(() => level) });
    return values.some(known) && panel(undefined, title, lineChart({ series, names: runs.map((run) => run.label), across: "run", format, from: 0 }));
  });
  const rate = (value) => `${bytes(value)}/s`;
  const bandwidths = c.bandwidths.map((row) => [row.collective, rate(row.baseline), rate(row.bus_bytes_per_second), changeCell(row.change, comparedFigures[0])]);
  return [
    el("h2", {}, "Case"), el("h3", {}, c.id),
    faint(c.runs.map((side, i) => `${runs[i].label}: ${side?.result ?? "absent"}`).join(", ")),
    el("div", { class: "panels" }, panels,
      bandwidths.length > 0 && panel("bandwidths", "Bus bandwidth", table(["collective", ">base", `>${runs.at(-1).label}`, ""], bandwidths))),
    c.reproduce && commandLine(c.reproduce),
  ];
}

function comparisonPage(main, comparison) {
  const { cases, runs } = comparison;
  const units = new Set(cases.flatMap((c) => c.runs.filter(Boolean).map((side) => (side.counts_samples ? "samples" : "tokens"))));
  const figures = comparedFigures
    .filter(({ key }) => cases.some((c) => c.runs.some((side) => known(side?.[key]))))
    .map((figure) => (figure.change === "speed" ? { ...figure, name: `${[...units].sort().join(" or ")}/s` } : figure));
  const view = el("section", { id: "case" });
  const show = (c) => {
    view.replaceChildren();
    fill(view, {}, comparedCaseView(c, comparison, figures));
  };
  const link = (c) => el("button", { class: "link", onclick: () => { show(c); view.scrollIntoView(); } }, c.id);
  const urgency = (c) => (regressed(c) ? 0 : c.findings.length ? 1 : 2);
  const noted = cases.filter((c) => c.findings.length).sort((a, b) => urgency(a) - urgency(b));
  const card = (c) => el("article", { class: regressed(c) ? "bad" : "known" }, el("h3", {}, link(c)), findingLines(c.findings));

  const few = runs.length <= 3;
  const labels = few ? runs.map((run) => run.label) : ["base", runs.at(-1).label];
  const headings = figures.flatMap(({ name, change }) => [...labels.map((label, i) => `>${i ? "" : name} ${label}`), ...(change ? [""] : [])]);
  const cells = (c) => [
    link(c), el("span", { class: c.breakdown ? "bad" : undefined }, c.runs.at(-1)?.result ?? c.breakdown ?? "–"),
    ...figures.flatMap((figure) => [
      ...(few ? c.runs : [c.baseline, c.runs.at(-1)]).map((side) =>
        figure.format(figureIn(c, side, figure.key)) + (figure.change === "speed" && side?.oversubscribed ? "*" : "")),
      ...(figure.change ? [changeCell(c[figure.change], figure)] : []),
    ]),
  ];
  const orders = { "Findings first": urgency, "Most slowed first": (c) => c.speed?.ratio ?? Infinity, "Most memory growth first": (c) => -(c.memory?.ratio ?? 0) };
  const differences = comparison.environment.flatMap(({ key, values }) =>
    [...groupBy(runs.keys(), (i) => values[i])].map(([value, which], i) => [i ? "" : key, which.map((run) => runs[run].label).join(" "), value ?? "(none)"]));
  const [configurationHeadings, ...configurations] = comparison.configurations;
  const role = (run) => (run.in_baseline ? "baseline" : run === runs.at(-1) ? "judged" : "shown");

  fill(main, {}, [
    banner(comparison.is_noisy && comparison.gate_status === 0 ? 3 : comparison.gate_status,
      `${comparison.word}: comparison of ${Math.max(runs.length, comparison.nights.length)} runs`, el("p", {}, comparison.verdict)),
    section("findings", "Findings",
      comparison.findings.map((finding) => el("article", { class: finding.warning ? "known" : "bad" }, findingLines([finding]))),
      noted.length ? gradually(noted, 5, (some) => some.map(card)) : comparison.findings.length === 0 && el("p", {}, "None.")),
    configurations.length > 0 && section("configurations", "Configurations", table(configurationHeadings.map((text, i) => (i > 1 ? ">" : "") + text), configurations)),
    historySection(comparison, link),
    section("runs", "Runs", table(["run", "role", "started", "report", "outcome"], runs.map((run) => [run.label, role(run), run.started, run.source, run.summary]))),
    section("environment", "What differs in the environments", differences.length ? table(["key", "runs", "value"], differences, "prose") : el("p", {}, "Nothing.")),
    section("cases", "All cases", caseList(cases, (c) => [c.id, ...c.findings.map((finding) => finding.code)].join(" "), orders, ["case", "result", ...headings], cells),
      cases.some((c) => c.runs.at(-1)?.oversubscribed) && faint("* Ranks shared cores or GPUs, so this is not the layout's speed.")),
    view,
  ]);
  if (cases.length > 0) show(noted[0] ?? cases[0]);
}
