// The page of one run.

const symbols = { good: "✓", bad: "✕", unsure: "!", known: "–" };
const urgency = (c) => ({ bad: 0, unsure: 1 })[toneOf(c)] ?? (c.status === "pass" && c.findings.length ? 2 : 3);

function findingsSection(cases, link) {
  const noted = cases.filter((c) => urgency(c) < 3).sort((a, b) => urgency(a) - urgency(b));
  const card = (c) => el("article", { class: c.as_expected ? "unsure" : toneOf(c) },
    el("h3", {}, link(c), ": ", c.outcome), findingLines(c.findings),
    c.expected !== "pass" && el("p", {}, `The suite expects ${c.expected}: ${c.expected_reason}`),
    !c.as_expected && commandLine(c.reproduce));
  const expected = cases.filter((c) => toneOf(c) === "known").length;
  return section("findings", "Findings", noted.length ? gradually(noted, 5, (some) => some.map(card)) : el("p", {}, "None."),
    expected > 0 && faint(`${expected} of the cases did not pass, as the suite says. Their findings are in each case's view.`));
}

function matrixSection(cases, choose) {
  const columnOf = (c) => [c.engine, c.model, c.precision].join("\n");
  const columns = [...groupBy(cases, columnOf).keys()].sort();
  const mark = (c) => el("button", {
    class: `mark ${toneOf(c)}`, "data-index": c.index, title: `${c.id}: ${c.outcome}`, "aria-label": `${c.id}: ${c.outcome}`, onclick: () => choose(c),
  }, symbols[toneOf(c)]);
  // Rows that need a look come first, since a long matrix scrolls.
  const layouts = [...groupBy(cases, (c) => c.layout)].map(([layout, group]) => ({ layout, group, calm: group.every((c) => c.as_expected) }));
  layouts.sort((a, b) => a.calm - b.calm || a.group[0].world_size - b.group[0].world_size);
  const rows = layouts.map(({ layout, group }) => {
    const cells = groupBy(group, columnOf);
    return [layout, String(group[0].world_size), ...columns.map((column) => cells.get(column)?.map(mark))];
  });
  const grid = table(["layout", ">ranks", ...columns], rows);
  return section("matrix", "Layouts", faint("✓ passed, ✕ failed, ! no verdict, – did not pass, as expected. Choose one to see it below."), grid);
}

function scalingSection(cases) {
  const scaled = cases.filter((c) => known(c.metrics.scaling_efficiency) && c.bench?.scaling_base);
  if (scaled.length === 0) {
    return section("scaling", "Scaling",
      faint("Not measured: it takes isograd bench, with one workload on several world sizes and a core or GPU for each rank."));
  }
  const byId = new Map(cases.map((c) => [c.id, c]));
  const panels = [...groupBy(scaled, (c) => `${c.bench.scaling} scaling from ${c.bench.scaling_base}`)].map(([title, group]) => {
    const first = byId.get(group[0].bench.scaling_base)?.world_size;
    const names = [...new Set([first, ...group.map((c) => c.world_size)])].filter(known).sort((a, b) => a - b);
    const families = groupBy(group, (c) => c.layout.replace(/\b(ddp|fsdp|hsdp|tp|pp)=[\dx]+/g, "$1"));
    const series = [...families].map(([name, members], i) => ({
      name, colour: colours[i % colours.length], dashed: i >= colours.length,
      values: names.map((ranks) => members.find((c) => c.world_size === ranks)?.metrics.scaling_efficiency ?? (ranks === first ? 1 : null)),
    }));
    return panel(undefined, title, lineChart({ series, names, across: "ranks", format: percent, from: 0, joined: true }));
  });
  return section("scaling", "Scaling", faint("Tokens a second for each rank, against the smallest case."), el("div", { class: "panels" }, panels));
}

function listSection(cases, link) {
  const orders = {
    "Findings first": urgency,
    "The suite's order": (c) => c.index,
    "Slowest first": (c) => c.metrics.tokens_per_second ?? Infinity,
    "Most memory first": (c) => -(c.metrics.peak_memory_bytes ?? 0),
  };
  const cells = (c) => [
    link(c), el("span", { class: toneOf(c) }, c.outcome), c.headline, digits(c.metrics.gradient_error),
    count(c.metrics.tokens_per_second) + (c.oversubscribed ? "*" : ""), bytes(c.metrics.peak_memory_bytes),
    percent(c.metrics.device_utilisation), percent(c.metrics.mfu), digits(c.metrics.joules_per_token),
  ];
  const units = new Set(cases.map((c) => (c.engine === "script" ? "samples" : "tokens")));
  const headings = ["case", "result", "tolerance used", ">grad error", `>${[...units].join(" or ")}/s`, ">memory", ">busy", ">MFU", ">J/token"];
  return section("cases", "All cases", caseList(cases, (c) => `${c.id} ${c.layout} ${c.outcome} ${c.headline}`, orders, headings, cells),
    cases.some((c) => c.oversubscribed) && faint("* Ranks shared cores or GPUs, so this is not the layout's speed."));
}

function runPage(main, run) {
  const cases = run.cases.map((c, index) => ({ ...c, index }));
  const view = el("section", { id: "case" });
  function show(c) {
    view.replaceChildren();
    fill(view, {}, [el("h2", {}, "Case"), caseView(c)]);
    main.querySelector('.mark[aria-pressed="true"]')?.removeAttribute("aria-pressed");
    main.querySelector(`.mark[data-index="${c.index}"]`)?.setAttribute("aria-pressed", "true");
  }
  function choose(c) {
    show(c);
    history.replaceState(null, "", `#${encodeURIComponent(c.id)}`);
    view.scrollIntoView();
  }
  const link = (c) => el("button", { class: "link", onclick: () => choose(c) }, c.id);
  fill(main, {}, [
    banner(run.status, `${run.word}: ${run.suite}${run.shard ? `, shard ${run.shard}` : ""}`, el("p", {}, run.summary), faint(`isograd, started ${run.started}`)),
    findingsSection(cases, link),
    answerSection(cases[0]),
    // A triage has no layout.
    cases[0]?.triage ? view : cases.length > 0 && [matrixSection(cases, choose), view, scalingSection(cases), listSection(cases, link)],
    section("environment", "Environment", table([], run.environment, "prose")),
  ]);
  const linked = cases.find((c) => `#${encodeURIComponent(c.id)}` === location.hash);
  if (linked) choose(linked);
  else if (cases.length > 0) show(cases.reduce((best, c) => (urgency(c) < urgency(best) ? c : best)));
}
