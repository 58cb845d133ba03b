(() => {
  "use strict";
  const data = JSON.parse(document.getElementById("data").textContent);
  const labels = new Map(data.labels);
  const byId = (id) => document.getElementById(id);
  const PAGE_ROWS = 25;
  // More canvases than this are drawn only as they come into view.
  const EAGER_CHARTS = 24;

  // Strings become text nodes, so nothing that a user recorded is ever read as markup.
  function make(tag, attributes, ...children) {
    const element = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) if (value) element.setAttribute(name, value);
    element.append(...children.filter((child) => child));
    return element;
  }

  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  const label = (metric) => (labels.has(metric) ? capital(labels.get(metric)) : metric);
  const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
  const percent = (share) => `${share < 0 ? "\u2212" : "+"}${Math.abs(100 * share).toFixed(1)}%`;
  const iso = (time) => new Date(1000 * time).toISOString().slice(0, 16).replace("T", " ");
  const day = (time, year = "numeric") =>
    new Date(1000 * time).toLocaleDateString("en-GB", { day: "numeric", month: "short", year: year || undefined, timeZone: "UTC" });
  const commit = (run) => run.commit.slice(0, 8);
  const badge = (text, kind) => make("span", { class: `badge ${kind ?? "quiet"}` }, text);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

  function show(metric, value, digits = { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }) {
    if (value === undefined) return "";
    const shown = metric === "mfu" ? 100 * value : value;
    const number = shown.toLocaleString("en", Math.abs(shown) >= 1000 ? { maximumFractionDigits: 0 } : digits);
    return number + (metric === "mfu" ? "%" : metric === "step_time" || metric === "e2e_time" ? " s" : "");
  }

  function table(element, heads, rows) {
    element.replaceChildren(make("thead", {}, make("tr", {}, ...heads)), make("tbody", {}, ...rows));
    return element;
  }

  // What a reader should know first of one metric of a series. A lower rank comes first on the page.
  function standing(series, track) {
    if (!track) return { rank: 5, text: "No figures" };
    const last = track.changes.at(-1);
    if (track.newest?.verdict === "regression") {
      return { rank: 0, kind: "worse", text: `Newest run ${percent(track.newest.change)}` };
    }
    if (last) {
      const text = `${percent(last.size)} since ${day(series.runs[track.runs[last.index]].time)}`;
      return { rank: last.verdict === "worse" ? 1 : 2, kind: last.verdict, text };
    }
    return track.values.length < data.minRuns ? { rank: 4, text: "Too little history" } : { rank: 3, text: "No change" };
  }

  function sparkline(track, kind) {
    const values = track.values.slice(-120);
    const [low, high] = paddedRange(Math.min(...values), Math.max(...values));
    const points = values.map((value, i) => `${(140 * i) / (values.length - 1 || 1)},${(30 * (high - value)) / (high - low)}`);
    const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline"));
    svg.style.cssText = `display: block; width: 140px; height: 30px; fill: none; stroke: var(--${kind ?? "quiet"})`;
    line.setAttribute("points", points.join(" "));
    return svg;
  }

  // At least 4% of the level, so that the noise of a steady series does not fill the chart.
  function paddedRange(low, high) {
    const middle = (low + high) / 2;
    const half = Math.max(0.62 * (high - low), 0.02 * Math.abs(middle)) || 1;
    return [low >= 0 ? Math.max(middle - half, 0) : middle - half, middle + half];
  }

  function drawChanges(plot, track) {
    const { ctx, bbox } = plot;
    const unit = uPlot.pxRatio;
    const x = (index) => plot.valToPos(index, "x", true);
    const edges = [0, ...track.changes.map((change) => change.index), track.values.length].map((i) => x(i - 0.5));
    const line = (x0, y0, x1, y1, width, dash) => {
      ctx.lineWidth = width * unit;
      ctx.setLineDash(dash);
      ctx.stroke(new Path2D(`M${x0} ${y0}L${x1} ${y1}`));
    };
    const write = (text, left, top, align) => {
      ctx.save();
      Object.assign(ctx, { textAlign: align, strokeStyle: colour("card"), lineWidth: 4 * unit, lineJoin: "round" });
      ctx.strokeText(text, left, top);
      ctx.fillText(text, left, top);
      ctx.restore();
    };
    ctx.save();
    ctx.clip(new Path2D(`M${bbox.left} 0h${bbox.width + 6 * unit}V${bbox.top + bbox.height}H${bbox.left}z`));
    ctx.font = `600 ${12 * unit}px ${getComputedStyle(document.body).fontFamily}`;
    ctx.textBaseline = "middle";
    let labelled = -Infinity;
    track.changes.forEach((change, i) => {
      const [previous, at, next] = edges.slice(i, i + 3);
      const reach = Math.max(x(data.levelPoints) - x(0), 24 * unit);
      const [before, after] = [change.before, change.after].map((level) => plot.valToPos(level, "y", true));
      ctx.strokeStyle = ctx.fillStyle = colour(change.verdict ?? "ink");
      line(at, bbox.top, at, bbox.top + bbox.height, 1, [4 * unit, 4 * unit]);
      line(Math.max(at - reach, previous), before, at, before, 2.5, []);
      line(at, after, Math.min(at + reach, next), after, 2.5, []);
      // Each level's figure stands across the line from it, where the series has no points.
      const apart = Math.abs(after - before) > 20 * unit;
      if (apart && at - previous > 70 * unit) write(show(track.metric, change.after), at - 6 * unit, after, "right");
      if (apart && next - at > 70 * unit) write(show(track.metric, change.before), at + 6 * unit, before, "left");
      if (at - labelled > 46 * unit) {
        write(percent(change.size), Math.min(at, bbox.left + bbox.width - 24 * unit), bbox.top - 10 * unit, "center");
        labelled = at;
      }
    });
    if (track.newest?.verdict === "regression") {
      const last = track.values.length - 1;
      const [usual, now] = [track.newest.baseline, track.values[last]].map((level) => plot.valToPos(level, "y", true));
      ctx.strokeStyle = ctx.fillStyle = colour("worse");
      line(x(last - track.newest.history), usual, x(last), usual, 1, [4 * unit, 4 * unit]);
      ctx.setLineDash([]);
      ctx.beginPath();
      ctx.arc(x(last), now, 5 * unit, 0, 2 * Math.PI);
      ctx.fill();
      write(`${show(track.metric, track.values[last])} (${percent(track.newest.change)})`, x(last) - 12 * unit, now, "right");
    }
    ctx.restore();
  }

  // Runs stand at equal steps: an import can give hundreds of them one time.
  function chart(holder, series, track) {
    const runAt = (index) => series.runs[track.runs[index]];
    const last = track.values.length - 1;
    const span = runAt(last).time - runAt(0).time;
    const severalYears = iso(runAt(0).time).slice(0, 4) !== iso(runAt(last).time).slice(0, 4);
    const tick = (time) => (span < 172800 ? iso(time).slice(5) : day(time, severalYears && "numeric"));
    const tip = make("div", { class: "tip", hidden: true });
    const axis = { stroke: () => colour("quiet"), ticks: { show: false }, font: `12px ${getComputedStyle(document.body).fontFamily}` };
    const ticks = (values) => values.map((value) => show(track.metric, value, { maximumSignificantDigits: 6 }));
    const options = {
      width: holder.clientWidth,
      height: holder.clientHeight,
      padding: [24, 28, 0, 0],
      legend: { show: false },
      cursor: { y: false },
      scales: {
        x: { time: false, range: (_, low, high) => [low - 0.5, Math.min(high, last) + 0.5] },
        y: { range: (_, low, high) => paddedRange(low, high) },
      },
      axes: [
        {
          ...axis,
          size: 28,
          space: 110,
          grid: { show: false },
          incrs: [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]),
          values: (_, indexes) => indexes.map((index) => (runAt(index) ? tick(runAt(index).time) : "")),
        },
        {
          ...axis,
          space: 40,
          grid: { stroke: () => colour("rule"), width: 1 },
          size: (_, values) => 18 + 7 * Math.max(5, ...(values ?? []).map((value) => value.length)),
          values: (_, values) => ticks(values),
        },
      ],
      series: [
        {},
        {
          stroke: () => `${colour("data")}55`,
          points: { show: true, size: last > 300 ? 3 : 5, width: 0, fill: () => colour("data") },
        },
      ],
      hooks: {
        draw: [(plot) => drawChanges(plot, track)],
        setCursor: [
          ({ cursor, over }) => {
            const run = runAt(cursor.idx);
            tip.hidden = !run;
            if (!run) return;
            tip.replaceChildren(
              make("b", {}, show(track.metric, track.values[cursor.idx])),
              make("div", { class: "quiet" }, `${iso(run.time)} UTC`),
              make("code", {}, [run.id, commit(run)].filter(Boolean).join(" \u00b7 ")),
            );
            tip.style.left = `${cursor.left + (cursor.left > over.clientWidth / 2 ? -tip.offsetWidth - 12 : 12)}px`;
          },
        ],
      },
    };
    const plot = new uPlot(options, [track.values.map((_, index) => index), track.values], holder);
    plot.over.append(tip);
    return plot;
  }

  function changeTable(series, track) {
    const rows = track.changes.map((change) => {
      const [previous, first] = [change.index - 1, change.index].map((index) => series.runs[track.runs[index]]);
      const cells = [
        badge(`${percent(change.size)} ${change.verdict ?? ""}`, change.verdict),
        `${show(track.metric, change.before)} \u2192 ${show(track.metric, change.after)}`,
        day(first.time),
        make("code", {}, first.id),
        make("code", {}, [...new Set([commit(previous), commit(first)])].filter(Boolean).join("..") || "\u2013"),
      ];
      return make("tr", { class: "change" }, ...cells.map((cell) => make("td", {}, cell)));
    });
    const heads = ["Change", "Level", "From", "First run", "Commits"].map((text) => make("th", {}, text));
    return rows.length ? make("div", { class: "scroll" }, table(make("table", {}), heads, rows)) : "";
  }

  function card(series) {
    const holder = make("div", { class: "chart", role: "img" });
    const below = make("div", {});
    const tabs = series.tracks.map((track) => make("button", { type: "button" }, label(track.metric)));
    let plot;
    let current = series.lead;
    series.draw = () => {
      plot?.destroy();
      plot = chart(holder, series, current);
    };
    function choose(track) {
      current = track;
      tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", series.tracks[i] === track));
      holder.setAttribute("aria-label", `${label(track.metric)} of ${series.name}, run by run`);
      const direction = track.better ? `${capital(track.better)} is better. ` : "";
      below.replaceChildren(changeTable(series, track), make("p", { class: "quiet" }, direction + (track.newest?.explanation ?? "")));
      if (plot) series.draw();
    }
    tabs.forEach((tab, i) => tab.addEventListener("click", () => choose(series.tracks[i])));
    choose(current);
    new ResizeObserver(() => holder.clientWidth && plot?.setSize({ width: holder.clientWidth, height: plot.height })).observe(holder);
    new IntersectionObserver((seen) => seen.at(-1).isIntersecting && !plot && series.draw(), { rootMargin: "600px" }).observe(holder);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot && series.draw());
    const title = make("div", {}, make("h3", {}, series.name), make("p", { class: "quiet" }, series.about));
    const header = make("header", {}, title, make("div", { class: "tabs" }, ...tabs));
    return make("article", { class: "card", id: series.anchor }, header, holder, below);
  }

  function overviewRow(series) {
    const { lead, status } = series;
    return make(
      "tr",
      {},
      make("td", {}, make("a", { href: lead && `#${series.anchor}` }, series.name), make("div", { class: "quiet" }, series.about)),
      make("td", { class: "number" }, series.runs.length.toLocaleString("en")),
      make("td", { class: "number" }, lead && show(lead.metric, lead.values.at(-1)), lead && make("div", { class: "quiet" }, label(lead.metric))),
      make("td", {}, lead && sparkline(lead, status.kind)),
      make("td", {}, badge(status.text, status.kind)),
    );
  }

  for (const [number, series] of data.series.entries()) {
    const rank = (track) => standing(series, track).rank;
    series.lead = series.tracks.filter((track) => track.main).sort((a, b) => rank(a) - rank(b))[0] ?? series.tracks[0];
    series.status = standing(series, series.lead);
    series.anchor = `series-${number + 1}`;
    series.about = series.details.join(" \u00b7 ");
    for (const run of series.runs) {
      run.series = series;
      run.metrics = new Map(run.metrics);
      run.words = [run.id, iso(run.time), run.commit, run.experiment, run.state, run.reason, series.name, series.about].join(" ").toLowerCase();
    }
  }
  data.series.sort((a, b) => a.status.rank - b.status.rank || a.name.localeCompare(b.name));
  const runs = data.series.flatMap((series) => series.runs).sort((a, b) => a.time - b.time).reverse();

  const present = new Set(runs.flatMap((run) => [...run.metrics.keys()]));
  const usual = ["step_time", "mfu", "tokens_per_second"].filter((metric) => present.has(metric));
  const columns = [
    { head: "Time (UTC)", key: (run) => run.time, cell: (run) => iso(run.time) },
    { head: "Run", key: (run) => run.id, cell: (run) => make("code", { title: run.id }, run.id) },
    { head: "Series", key: (run) => run.series.name, cell: (run) => make("span", { title: run.series.about }, run.series.name) },
    { head: "Chips", kind: "number", key: (run) => run.series.chips, cell: (run) => String(run.series.chips) },
    { head: "Experiment", key: (run) => run.experiment || undefined, cell: (run) => run.experiment },
    { head: "Commit", key: (run) => run.commit || undefined, cell: (run) => make("code", { title: run.commit }, commit(run)) },
    ...(usual.length ? usual : [...present].slice(0, 4)).map((metric) => ({
      head: label(metric),
      kind: "number",
      key: (run) => run.metrics.get(metric),
      cell: (run) => show(metric, run.metrics.get(metric)),
    })),
    {
      head: "State",
      key: (run) => run.state || undefined,
      cell: (run) => run.state && Object.assign(badge(run.state, run.state === "failed" ? "worse" : null), { title: run.reason }),
    },
  ].filter((column) => runs.some((run) => column.key(run) !== undefined));
  const view = { column: columns[0], sign: -1, rows: PAGE_ROWS };

  function showRuns() {
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const matching = runs.filter((run) => words.every((word) => run.words.includes(word)));
    matching.sort((a, b) => {
      const [one, other] = [a, b].map(view.column.key);
      // Empty cells come last in either direction.
      if (one === undefined || other === undefined) return (one === undefined) - (other === undefined);
      return view.sign * (one < other ? -1 : one > other ? 1 : 0);
    });
    const heads = columns.map((column) => {
      const button = make("button", { type: "button" }, column.head);
      button.addEventListener("click", () => {
        Object.assign(view, { column, sign: view.column === column ? -view.sign : 1 });
        showRuns();
        byId("runs").querySelector("[aria-sort] button").focus();
      });
      const order = view.sign > 0 ? "ascending" : "descending";
      return make("th", { class: column.kind, "aria-sort": view.column === column && order }, button);
    });
    const row = (run) => make("tr", { class: run.state && "left-out" }, ...columns.map((each) => make("td", { class: each.kind }, each.cell(run))));
    table(byId("runs"), heads, matching.slice(0, view.rows).map(row));
    byId("run-count").textContent = matching.length ? `${Math.min(view.rows, matching.length)} of ${matching.length.toLocaleString("en")}` : "none match";
    byId("more").hidden = matching.length <= view.rows;
    const visible = new Set(matching.map((run) => run.series));
    for (const series of data.series) for (const element of series.elements) element.hidden = !visible.has(series);
  }

  const withRank = (rank) => data.series.filter((series) => series.status.rank === rank).length;
  const findings = [
    withRank(0) && `the newest run regressed in ${count(withRank(0), "series", "series")}`,
    withRank(1) && `${count(withRank(1), "series", "series")} last moved to a worse level`,
  ].filter(Boolean);
  const unjudged = data.series.filter(({ status }) => status.rank === 2 && !status.kind).length;
  let calm = withRank(2) + withRank(3) ? "Every series is level, or last moved for the better." : "There is too little history to judge.";
  if (unjudged) calm = `${count(unjudged, "series", "series")} changed level.`;
  byId("headline").append(findings.length ? make("span", { class: "worse" }, `${capital(findings.join(", and "))}.`) : calm);
  const dates = [...new Set([day(runs.at(-1).time), day(runs[0].time)])].join(" to ");
  byId("scope").textContent = `${count(runs.length, "run")} in ${count(data.series.length, "series", "series")}, ${dates}`;
  byId("method").textContent =
    "A series is the runs that share model, hardware, software, chips, precision, batch and sequence length. " +
    `A change is a lasting move of ${+(100 * data.minChange).toFixed(4)}% or more; its levels are the medians of up to ${data.levelPoints} runs on each side. ` +
    "Charts leave out failed and excluded runs. Drag across one to zoom, and double-click to go back. " +
    `Made by Tensorway on ${iso(data.made)} UTC.`;

  for (const series of data.series) series.elements = [overviewRow(series), ...(series.lead ? [card(series)] : [])];
  const heads = ["Series", "Runs", "Newest", "Trend", "Standing"].map((text, i) => make("th", { class: (i === 1 || i === 2) && "number" }, text));
  table(byId("overview"), heads, data.series.map((series) => series.elements[0]));
  byId("charts").append(...data.series.flatMap((series) => series.elements.slice(1)));
  for (const series of data.series.slice(0, EAGER_CHARTS)) series.draw?.();
  byId("filter").addEventListener("input", showRuns);
  byId("more").addEventListener("click", () => {
    view.rows *= 4;
    showRuns();
  });
  showRuns();
})();
