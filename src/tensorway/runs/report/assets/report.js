// The headline, the overview and a card for each series. Every verdict comes from `check`; none is made here.
// More canvases than this are drawn only as they come into view.
const EAGER_CHARTS = 24;
const MOST_TABS = 8;
const MOST_FINDINGS = 5;
const FEW_SERIES = 8;
// In the order in which series stand on the page.
const STANDINGS = ["regression", "failed", "changed", "slipped", "ok", "too_little_history", "not_judged", "left_out"];

function standingOf(series) {
  if (["regression", "failed"].includes(series.verdict)) return series.verdict;
  if (series.findings.some((each) => !each.verdict)) return "changed";
  return series.findings.length ? "slipped" : (series.verdict ?? "left_out");
}

function blame(series, finding) {
  const run = series.runs.find((each) => each.id === finding.run);
  const commit = finding.commit ? [", commit ", make("code", { class: "commit" }, finding.commit)] : [];
  return [run ? runButton(run) : make("code", {}, finding.run), ...commit];
}

function findingLines(series, finding) {
  const note = finding.fails ? "" : finding.verdict ? " (passes check)" : " (its name does not tell which way is better)";
  const steps = (finding.steps ?? []).map((step) => make("div", { class: "quiet" }, `${moved(step.size, step.verdict)} from `, ...blame(series, step)));
  return make(
    "div",
    { class: "finding" },
    badge(moved(finding.size, finding.verdict), finding.fails ? "worse" : "warning"),
    ` ${label(finding.metric)}${note}`,
    make("div", { class: "quiet" }, finding.verdict ? "First slow run " : "From ", ...blame(series, finding), `, ${day(finding.time)}`),
    ...steps,
  );
}

function standing(series) {
  const lines = series.findings.slice(0, MOST_FINDINGS).map((finding) => findingLines(series, finding));
  if (series.findings.length > MOST_FINDINGS) lines.push(make("div", { class: "quiet" }, `and ${series.findings.length - MOST_FINDINGS} more`));
  if (series.verdict === "failed") {
    const run = series.runs[series.newest];
    const text = series.failures > 1 ? `The last ${series.failures} runs failed` : "The last run failed";
    return [make("div", { class: "finding" }, badge(text, "worse"), make("div", { class: "quiet" }, runButton(run), run.error && `: ${run.error.slice(0, 120)}`))];
  }
  const text = { ok: "No regression", too_little_history: "Too little history" }[series.verdict] ?? "Not judged";
  return lines.length ? lines : [badge(text, series.verdict === "ok" ? "better" : null)];
}

function changeTable(series, track) {
  const rows = track.changes.map((change) => {
    const [previous, first] = [change.index - 1, change.index].map((index) => series.runs[track.runs[index]]);
    const cells = [
      badge(moved(change.size, change.verdict), change.verdict),
      runButton(first),
      make("code", {}, [...new Set([previous.commit, first.commit])].filter(Boolean).join("..") || "\u2013"),
      `${show(track.metric, change.before)} \u2192 ${show(track.metric, change.after)}`,
      day(first.time),
    ];
    return make("tr", { class: "change" }, ...cells.map((cell) => make("td", {}, cell)));
  });
  const heads = ["Change", "First run", "Commits", "Level", "From"].map((text) => make("th", {}, text));
  return rows.length ? make("div", { class: "scroll" }, table(make("table", {}), heads, rows)) : "";
}

function card(series) {
  const holder = make("div", { class: "chart", role: "application", tabindex: "0" });
  const below = make("div", {});
  const tabs = series.tracks.map((track) => make("button", { type: "button", click: () => choose(track) }, label(track.metric)));
  const options = series.tracks.map((track) => make("option", { selected: track === series.lead }, label(track.metric)));
  const menu = make("select", { "aria-label": "Metric", change: () => choose(series.tracks[menu.selectedIndex]) }, ...options);
  let plot;
  let current;
  series.draw = () => {
    plot?.destroy();
    plot = chart(holder, series, current);
  };
  function choose(track) {
    current = track;
    tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", series.tracks[i] === track));
    holder.setAttribute("aria-label", `${label(track.metric)} of ${series.name}. The arrow keys go from run to run, and Enter opens one.`);
    const direction = track.better ? `${capital(track.better)} is better. ` : "Its name does not tell which way is better. ";
    below.replaceChildren(changeTable(series, track), make("p", { class: "quiet" }, direction + (track.newest?.explanation ?? "")));
    if (plot) series.draw();
  }
  choose(series.lead);
  new ResizeObserver(() => holder.clientWidth && plot?.setSize({ width: holder.clientWidth, height: plot.height })).observe(holder);
  new IntersectionObserver((seen) => seen.at(-1).isIntersecting && !plot && series.draw(), { rootMargin: "600px" }).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot && series.draw());
  const title = make("div", {}, make("h3", {}, series.name), make("p", { class: "quiet" }, series.about));
  const header = make("header", {}, title, tabs.length > MOST_TABS ? menu : make("div", { class: "tabs" }, ...tabs));
  return make("article", { class: "card", id: series.anchor }, header, holder, below);
}

function overviewRow(series) {
  const { lead } = series;
  return make(
    "tr",
    { "data-verdict": series.verdict },
    make("td", {}, make("a", { href: lead && `#${series.anchor}` }, series.name), make("div", { class: "quiet" }, series.about)),
    make("td", { class: "number wide" }, lead && show(lead.metric, lead.values.at(-1)), lead && make("div", { class: "quiet" }, label(lead.metric))),
    make("td", { class: "wide" }, lead && sparkline(lead, series.verdict === "regression" ? "worse" : null)),
    make("td", {}, ...standing(series)),
  );
}

function headline() {
  const having = (...names) => data.series.filter((series) => names.includes(series.standing)).length;
  const say = (number, text) => number && `${count(number, "series", "series")} ${text}`;
  const alarms = [say(having("regression"), "got worse"), say(having("failed"), "ended in a failed run")].filter(Boolean);
  const remarks = [
    say(having("changed"), "changed in a metric that cannot be judged"),
    say(having("slipped"), "had a slowdown that passes check"),
    say(having("too_little_history", "not_judged"), "cannot be judged yet"),
  ].filter(Boolean);
  const calm = !alarms.length && (remarks.length ? having("ok") && `${say(having("ok"), "held steady")}. ` : "No series has regressed.");
  return [alarms.length && make("span", { class: "worse" }, `${alarms.join(", and ")}. `), calm, remarks.length && `${remarks.join("; ")}.`].filter(Boolean);
}

function main() {
  if (!data.series.length) {
    byId("headline").textContent = data.isFiltered ? "No run matches." : "There are no runs yet.";
    byId("scope").textContent = `Add some with tensorway runs record, or tensorway runs import. Made on ${iso(data.made)} UTC.`;
    return;
  }
  byId("content").hidden = false;
  for (const [number, series] of data.series.entries()) {
    series.lead = series.tracks.find((track) => track.metric === series.findings[0]?.metric) ?? series.tracks[0];
    series.standing = standingOf(series);
    series.anchor = `series-${number + 1}`;
    series.about = series.details.join(" \u00b7 ");
    series.words = wordsOf(...series.ids, ...series.details);
    for (const run of series.runs) {
      run.series = series;
      run.metrics = new Map(run.metrics);
      run.words = [...series.words, ...wordsOf(run.id, iso(run.time), run.fullCommit, run.experiment, run.state, run.excluded)];
    }
  }
  data.series.sort((a, b) => STANDINGS.indexOf(a.standing) - STANDINGS.indexOf(b.standing) || a.name.localeCompare(b.name));
  const runs = data.series.flatMap((series) => series.runs).sort((a, b) => a.time - b.time).reverse();

  byId("headline").append(...headline());
  const dates = [...new Set([day(runs.at(-1).time), day(runs[0].time)])].join(" to ");
  byId("scope").textContent = `${count(runs.length, "run")} in ${count(data.series.length, "series", "series")}, ${dates}`;
  byId("method").textContent =
    "A series is the runs that share model, hardware, software, chips, precision, batch, sequence length and kind of benchmark. " +
    "Its standing is what tensorway runs check says of its newest run. " +
    `A change is a lasting move of ${+(100 * data.minChange).toFixed(4)}% or more; its levels are the medians of up to ${data.levelPoints} runs on each side. ` +
    "Charts leave out failed and excluded runs. Drag across one to zoom, and double-click to go back; or use the arrow keys. " +
    `Made by Tensorway on ${iso(data.made)} UTC.`;

  for (const series of data.series) series.elements = [overviewRow(series), ...(series.lead ? [card(series)] : [])];
  const heads = [["Series"], ["Newest", "number wide"], ["Trend", "wide"], ["Standing"]].map(([text, kind]) => make("th", { class: kind }, text));
  table(byId("overview"), heads, data.series.map((series) => series.elements[0]));
  byId("charts").append(...data.series.flatMap((series) => series.elements.slice(1)));
  for (const series of data.series.slice(0, EAGER_CHARTS)) series.draw?.();
  byId("series-filter").hidden = data.series.length <= FEW_SERIES;
  byId("series-filter").addEventListener("input", ({ target }) => {
    const visible = new Set(filtered(data.series, target.value));
    for (const series of data.series) for (const element of series.elements) element.hidden = !visible.has(series);
  });
  runTable(runs);
}

main();
