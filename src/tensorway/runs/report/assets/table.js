// The table of runs, its filter, and the dialog that shows one run.
const PAGE_ROWS = 25;
const METRIC_COLUMNS = 4;

function openRun(run) {
  const list = (title, pairs) =>
    pairs.length && make("section", {}, make("h3", {}, title), make("dl", {}, ...pairs.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, String(value))])));
  const about = [
    ["Series", `${run.series.name} (${run.series.details.join(", ")})`],
    ["Time", `${iso(run.time)} UTC`],
    ["Commit", run.fullCommit],
    ["Result", run.state === "failed" ? "failed" : "succeeded"],
    ["Error", run.error],
    ["Excluded", run.excluded],
    ["Accepted", run.accepted],
  ];
  const dialog = byId("run");
  dialog.replaceChildren(
    make(
      "div",
      {},
      make("header", {}, make("h2", { id: "run-title" }, run.id), make("button", { type: "button", click: () => dialog.close() }, "Close")),
      list("Run", about.filter(([, value]) => value)),
      list("Metrics", [...run.metrics]),
      list("Settings", run.settings.map((number) => data.settings[number])),
    ),
  );
  dialog.showModal();
}

const runButton = (run) => make("button", { type: "button", class: "run", title: run.id, click: () => openRun(run) }, make("code", {}, run.id));

const AMOUNT = /^(?:\d+ chips?|(?:batch|sequence) \d+)$/;
const simplified = (text) => text.toLowerCase().replace(/(?<=\d),(?=\d{3})/g, "").replace(/\bchips\b/g, "chip");

// The words that a filter can find. An amount, such as "16 chips", is one of them too.
function wordsOf(...texts) {
  const found = texts.filter(Boolean).map(simplified);
  return [...found.filter((text) => AMOUNT.test(text)), ...found.flatMap((text) => text.split(/[\s,]+/))];
}

// A term that is a whole word somewhere finds only that word. Otherwise it finds the start of a word, or of a part.
function filtered(items, query) {
  const terms = simplified(query).match(/\d+\s+chip\b|(?:batch|sequence)\s+\d+\b|[^\s,]+/g) ?? [];
  return terms.reduce((left, typed) => {
    const term = typed.replace(/\s+/, " ");
    const has = (item) => item.words.includes(term);
    const starts = (word) => word.startsWith(term) || [..."-_/:."].some((mark) => word.includes(mark + term));
    return left.filter(AMOUNT.test(term) || items.some(has) ? has : (item) => item.words.some(starts));
  }, items);
}

function runColumns(runs) {
  const present = new Set(runs.flatMap((run) => [...run.metrics.keys()]));
  const rank = (metric) => ({ tflops_per_second: 2, e2e_time: 2 })[metric] ?? (labels.has(metric) ? 0 : 1);
  const leads = new Set(runs.map((run) => run.series.tracks[0]?.metric));
  const metrics = [...new Set([...data.metrics, ...present])]
    .filter((metric) => present.has(metric) && (rank(metric) === 0 || leads.has(metric) || leads.size === 1))
    .sort((a, b) => rank(a) - rank(b))
    .slice(0, METRIC_COLUMNS);
  const other = (run) => (metrics.some((metric) => run.metrics.has(metric)) ? undefined : [...run.metrics][0]);
  return [
    { head: "Time (UTC)", kind: "wide", key: (run) => run.time, cell: (run) => iso(run.time) },
    { head: "Run", key: (run) => run.id, cell: runButton },
    {
      head: "Series",
      key: (run) => `${run.series.name} ${run.series.about}`,
      cell: (run) => make("div", { class: "series" }, run.series.name, make("div", { class: "quiet" }, run.series.about)),
    },
    { head: "Experiment", kind: "wide", key: (run) => run.experiment, cell: (run) => run.experiment },
    { head: "Commit", kind: "wide", key: (run) => run.commit, cell: (run) => make("code", { title: run.fullCommit }, run.commit) },
    ...metrics.map((metric) => ({
      head: label(metric),
      kind: "number",
      key: (run) => run.metrics.get(metric),
      cell: (run) => show(metric, run.metrics.get(metric)),
    })),
    {
      head: "Other",
      kind: "number",
      key: (run) => other(run)?.[1],
      cell: (run) => other(run) && make("div", {}, show(...other(run)), make("div", { class: "quiet" }, label(other(run)[0]))),
    },
    { head: "State", key: (run) => run.state, cell: (run) => run.state && badge(run.state, run.state === "failed" ? "worse" : null) },
  ].filter((column) => runs.some((run) => column.key(run) !== undefined));
}

function runTable(runs) {
  const view = { head: "Time (UTC)", sign: -1, rows: PAGE_ROWS };

  function draw() {
    const matching = [...filtered(runs, byId("filter").value)];
    const columns = runColumns(matching);
    const sorted = columns.find((column) => column.head === view.head) ?? columns[0];
    matching.sort((a, b) => {
      const [one, other] = [a, b].map(sorted.key);
      // Empty cells come last in either direction.
      if (one === undefined || other === undefined) return (one === undefined) - (other === undefined);
      return view.sign * (one < other ? -1 : one > other ? 1 : 0);
    });
    const heads = columns.map((column) => {
      const click = () => {
        Object.assign(view, { head: column.head, sign: sorted === column ? -view.sign : 1 });
        draw();
        byId("runs").querySelector("[aria-sort] button").focus();
      };
      const order = view.sign > 0 ? "ascending" : "descending";
      return make("th", { class: column.kind, "aria-sort": sorted === column && order }, make("button", { type: "button", click, title: column.head }, column.head));
    });
    const row = (run) =>
      make(
        "tr",
        { class: ["failed", "excluded"].includes(run.state) && "left-out", click: ({ target }) => target.closest("button") || openRun(run) },
        ...columns.map((each) => make("td", { class: each.kind }, each.cell(run))),
      );
    table(byId("runs"), heads, matching.slice(0, view.rows).map(row));
    byId("run-count").textContent = matching.length ? `${Math.min(view.rows, matching.length)} of ${matching.length.toLocaleString("en")}` : "none match";
    byId("more").hidden = matching.length <= view.rows;
  }

  byId("filter").addEventListener("input", draw);
  byId("more").addEventListener("click", () => {
    view.rows *= 4;
    draw();
  });
  byId("run").addEventListener("click", ({ target }) => target === byId("run") && target.close());
  draw();
}
