// One metric of one series, drawn run by run.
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
  if (track.newest?.verdict === "regression") {
    const last = track.values.length - 1;
    const [usual, now] = [track.newest.baseline, track.values[last]].map((level) => plot.valToPos(level, "y", true));
    ctx.strokeStyle = ctx.fillStyle = colour("worse");
    line(x(0), usual, x(last), usual, 1, [4 * unit, 4 * unit]);
    ctx.setLineDash([]);
    ctx.beginPath();
    ctx.arc(x(last), now, 5 * unit, 0, 2 * Math.PI);
    ctx.fill();
  }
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
    if (at - labelled > 84 * unit) {
      write(moved(change.size, change.verdict), Math.max(Math.min(at, bbox.left + bbox.width - 40 * unit), bbox.left + 40 * unit), bbox.top - 10 * unit, "center");
      labelled = at;
    }
  });
  ctx.restore();
}

// Runs stand at equal steps: an import can give hundreds of them one time.
function chart(holder, series, track) {
  const runAt = (index) => series.runs[track.runs[index]];
  const last = track.values.length - 1;
  const span = runAt(last).time - runAt(0).time;
  const severalYears = iso(runAt(0).time).slice(0, 4) !== iso(runAt(last).time).slice(0, 4);
  const tick = (time) => (span < 172800 ? iso(time).slice(5) : day(time, severalYears && "numeric"));
  const tip = make("div", { class: "tip", hidden: true, role: "status" });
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
            make("code", {}, [run.id, run.commit].filter(Boolean).join(" \u00b7 ")),
          );
          // Beside the point where there is room, and always within the chart.
          const [inner, outer] = [over.getBoundingClientRect().left, holder.getBoundingClientRect().left];
          const beside = inner - outer + cursor.left + (cursor.left > over.clientWidth / 2 ? -tip.offsetWidth - 12 : 12);
          tip.style.left = `${Math.max(0, Math.min(beside, holder.clientWidth - tip.offsetWidth))}px`;
        },
      ],
    },
  };
  const plot = new uPlot(options, [track.values.map((_, index) => index), track.values], holder);
  holder.replaceChildren(plot.root, tip);

  function point(index) {
    const { min, max } = plot.scales.x;
    if (index < min || index > max) plot.setScale("x", { min: 0, max: last });
    // The scale is applied in a microtask.
    queueMicrotask(() => plot.setCursor({ left: plot.valToPos(index, "x"), top: plot.valToPos(track.values[index], "y") }));
  }
  holder.onfocus = () => holder.matches(":focus-visible") && point(last);
  holder.onblur = () => plot.setCursor({ left: -10, top: -10 });
  holder.onkeydown = (event) => {
    const at = plot.cursor.idx ?? last;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: last }[event.key];
    if (event.key === "Enter") openRun(runAt(at));
    else if (to !== undefined) point(Math.max(0, Math.min(to, last)));
    else return;
    event.preventDefault();
  };
  // A tap shows the point's value, as a mouse does without a click.
  plot.over.addEventListener("pointerdown", (event) => plot.setCursor({ left: event.offsetX, top: event.offsetY }));
  return plot;
}
