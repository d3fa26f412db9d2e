"use strict";
const { figures, rows, instructions, strings } = JSON.parse(document.getElementById("data").textContent);
const { trace } = figures;
const UNITS = ["weights", "pe", "act", "pool", "dve", "sp", "dma"];
const COLOURS = ["#86aee0", "#3b74c4", "#e08a2e", "#9467bd", "#3a9e5f", "#8a94a3", "#d1495b"];
const byId = (id) => document.getElementById(id);

function add(parent, tag, text, attributes = {}) {
  const child = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  child.textContent = text ?? "";
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return child;
}

function scaled(value, step, units, digits = 3) {
  let power = 0;
  while (power < units.length - 1 && value >= step ** (power + 1)) power++;
  return `${Number((value / step ** power).toPrecision(digits))} ${units[power]}`;
}
const time = (ns, digits) => scaled(ns, 1e3, ["ns", "µs", "ms", "s"], digits);
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const total = figures.total_ns;
const moved = figures.hbm_read_bytes + figures.hbm_written_bytes;

function headline() {
  byId("name").textContent = figures.program || "opentrn profile";
  document.title = `${figures.program} – opentrn profile`;
  const cores = `${figures.cores} core${figures.cores > 1 ? "s" : ""}`;
  byId("about").textContent = `${figures.chip}, ${cores}, ${figures.instructions} instructions. Times are modelled unless marked otherwise.`;
  const speed = figures.flops / (total || 1);
  const cards = [
    ["Modelled time", time(total), `compute span ${time(figures.compute_span_ns)}`],
    trace && [`Trace (${trace.time})`, time(trace.total_ns), `span ${time(trace.compute_span_ns)}, ${trace.instance_type}`],
    ["Bound by", figures.bound_by.replace("_", " "), figures.bound_by_meaning],
    ["HBM traffic", bytes(moved), `${percent(moved / (total || 1), figures.peak_hbm_bytes_per_ns)} of the peak rate`],
    ["Matmuls", `${Number((speed / 1e3).toPrecision(3))} TFLOP/s`, `${percent(speed, figures.peak_flops_per_ns)} of the 16-bit peak`],
    ["SBUF peak", bytes(figures.sbuf_peak_bytes), `of ${bytes(figures.sbuf_bytes)} a partition`],
  ];
  for (const [label, value, note] of cards.filter(Boolean)) {
    const card = add(byId("cards"), "div", "", { class: "card" });
    add(card, "span", label);
    add(card, "b", value);
    add(card, "small", note);
  }
  byId("caution").hidden = figures.caution === null;
  byId("caution").textContent = figures.caution;
}

// A column is a heading, a function that gives a text or (for a bar) a share, and a class.
function table(id, items, columns) {
  columns = columns.filter(Boolean);
  byId(id).parentElement.hidden = items.length === 0;
  const head = add(byId(id), "tr");
  for (const [heading, , kind] of columns) add(head, "th", heading, { class: kind ?? "" });
  items.forEach((item) => {
    const row = add(byId(id), "tr", "", item.meaning ? { title: item.meaning } : {});
    for (const [heading, value, kind] of columns) {
      const cell = add(row, "td", heading ? value(item) : "", { class: kind ?? "" });
      if (!heading) add(cell, "div", "", { class: "bar" }).style.width = percent(value(item), total);
    }
  });
}

function tables() {
  table("critical", figures.critical_path, [
    ["cause", (it) => it.cause.replace("_", " "), "left"],
    ["", (it) => it.ns, "wide"],
    ["share", (it) => percent(it.ns, total)],
    ["time", (it) => time(it.ns)],
  ]);
  const units = figures.units.map((unit, n) => ({ ...unit, traced: trace?.units[n] }));
  table("units", units.filter((unit) => unit.count > 1 || (unit.count && unit.unit === "dma")), [
    ["unit", (it) => (figures.cores > 1 ? `core ${it.core} ${it.unit}` : it.unit), "left"],
    ["", (it) => it.active_ns, "wide"],
    ["share", (it) => percent(it.active_ns, total)],
    ["time", (it) => time(it.active_ns)],
    trace && ["in trace", (it) => time(it.traced.active_ns)],
  ]);
  table("sources", figures.costliest_sources, [
    ["critical", (it) => time(it.critical_ns)],
    ["busy", (it) => time(it.busy_ns)],
    ["instructions", (it) => it.instructions],
    ["source", (it) => it.source, "wide"],
  ]);
  table("instructions", figures.costliest_instructions, [
    ["critical", (it) => time(it.critical_ns)],
    ["core:engine:index", (it) => `${it.core}:${it.engine}:${it.index}`, "left"],
    ["instruction", (it) => it.text, "wide"],
  ]);
  table("classes", figures.classes, [
    ["class", (it) => `${it.unit} ${it.opcode}${it.unit === it.engine ? "" : ` from ${it.engine}`}${it.forms.length ? ` (${it.forms.join(", ")})` : ""}${it.calibrated ? "" : " *"}`, "wide"],
    ["count", (it) => it.count],
    ["busy", (it) => time(it.busy_ns)],
    ["critical", (it) => time(it.critical_ns)],
    ["mean", (it) => time(it.mean_ns)],
    trace && ["mean in trace", (it) => (it.trace_mean_ns === null ? "" : time(it.trace_mean_ns))],
    trace && ["error", (it) => (it.error === null ? "" : percent(it.error, 1))],
  ]);
}

function roofline() {
  const svg = byId("roofline");
  const [peak, bandwidth] = [figures.peak_flops_per_ns / 1e3, figures.peak_hbm_bytes_per_ns / 1e3];
  const intensity = figures.flops / Math.max(moved, 1);
  const runs = figures.flops > 0 ? [figures, trace].filter(Boolean) : [];
  const speeds = runs.map((run) => figures.flops / Math.max(run.total_ns, 1) / 1e3);
  const decades = (values) => [Math.floor(Math.log10(Math.min(...values))), Math.ceil(Math.log10(Math.max(...values)))];
  const [x0, x1] = decades([1, 5e3, intensity || 1]);
  const [y0, y1] = decades([bandwidth * 10 ** x0, peak * 1.5, ...speeds]);
  const x = (value) => 48 + (356 * (Math.log10(value) - x0)) / (x1 - x0);
  const y = (value) => 194 - (184 * (Math.log10(value) - y0)) / (y1 - y0);
  const label = (power) => (Math.abs(power) > 3 ? `1e${power}` : `${Number(`1e${power}`)}`);
  for (let power = x0; power <= x1; power++) {
    add(svg, "path", "", { class: "grid", d: `M${x(10 ** power)} 10V194` });
    add(svg, "text", label(power), { x: x(10 ** power), y: 208, "text-anchor": "middle" });
  }
  for (let power = y0; power <= y1; power++) {
    add(svg, "path", "", { class: "grid", d: `M48 ${y(10 ** power)}H404` });
    add(svg, "text", label(power), { x: 44, y: y(10 ** power) + 4, "text-anchor": "end" });
  }
  add(svg, "text", "matmul FLOP for each byte of HBM traffic", { x: 226, y: 225, "text-anchor": "middle" });
  add(svg, "text", "TFLOP/s", { transform: "translate(10 102) rotate(-90)", "text-anchor": "middle" });
  add(svg, "path", "", { class: "roof", d: `M48 ${y(bandwidth * 10 ** x0)}L${x(peak / bandwidth)} ${y(peak)}H404` });
  add(svg, "text", `16-bit peak ${Math.round(peak)}`, { x: 402, y: y(peak) - 5, "text-anchor": "end" });
  runs.forEach((run, n) => {
    const [cx, cy, left] = [x(intensity), y(speeds[n]), x(intensity) > 330];
    add(svg, "circle", "", { cx, cy, r: n ? 7 : 4, fill: n ? "none" : COLOURS[1], stroke: COLOURS[n ? 6 : 1], "stroke-width": 2 });
    const text = n ? "trace" : "modelled";
    add(svg, "text", text, { x: cx + (left ? -11 : 11), y: cy + 12 * n, "text-anchor": left ? "end" : "start" });
  });
  if (!runs.length) add(svg, "text", "This program has no matmuls.", { x: 260, y: 170, "text-anchor": "middle" });
}

function timeline() {
  const canvas = byId("timeline");
  const pen = canvas.getContext("2d");
  const [LEFT, ROW, SHORTEST] = [72, 18, 20];
  const whole = Math.max(total, trace?.total_ns ?? 0, SHORTEST);
  let [from, to, height] = [0, whole, 20];
  rows.forEach((row, n) => {
    row.opens = n > 0 && (n === 1 || row.group !== rows[n - 1].group);
    row.top = height += row.opens ? ROW : 0;
    height += ROW;
  });
  const width = () => canvas.clientWidth - LEFT;
  const xOf = (ns) => LEFT + ((ns - from) / (to - from)) * width();
  const timeAt = (event) => from + ((event.clientX - canvas.getBoundingClientRect().left - LEFT) / width()) * (to - from);

  function drawRow(row) {
    const lane = (ROW - 4) / row.lanes;
    // The pale whole of each event, then its busy part. One that adds no pixel to the last is left out.
    for (const [first, alpha] of [[0, 0.2], [2, 1]]) {
      pen.globalAlpha = alpha;
      const painted = [];
      for (const event of row.events) {
        if (event[first + 1] < from || event[first] > to) continue;
        const [left, right] = [Math.max(xOf(event[first]), LEFT), Math.min(xOf(event[first + 1]), LEFT + width())];
        const [last, critical] = [painted[event[4]], row.unit === "critical"];
        if (last && left >= last[0] && right <= last[1]) continue;
        const start = first === 0 && last && left >= last[0] ? Math.max(left, last[1]) : left;
        const size = Math.max(right - start - (first && right - start > 4 ? 1 : 0), 0.6);
        painted[event[4]] = [left, start + size];
        pen.fillStyle = COLOURS[critical ? event[4] : UNITS.indexOf(row.unit)];
        pen.fillRect(start, row.top + 2 + (critical ? 0 : event[4] * lane), size, lane);
        const name = strings[instructions[event[5]][1]];
        if (first && row.lanes === 1 && size > 6.5 * name.length + 6) {
          pen.fillStyle = "#fff";
          pen.fillText(name, start + 3, row.top + 13);
        }
      }
    }
  }

  function draw() {
    const style = getComputedStyle(canvas);
    const [ink, faint, line] = ["--ink", "--faint", "--line"].map((name) => style.getPropertyValue(name));
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const rough = ((to - from) * 110) / Math.max(width(), 110);
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      pen.fillStyle = line;
      pen.fillRect(xOf(tick * step), 4, 1, height);
      pen.fillStyle = faint;
      const [label, left] = [time(tick * step, 10), xOf(tick * step) + 4];
      if (left + pen.measureText(label).width <= canvas.clientWidth) pen.fillText(label, left, 13);
    }
    for (const row of rows) {
      pen.fillStyle = ink;
      if (row.opens) pen.fillText(row.group, 0, row.top - 4);
      pen.fillStyle = faint;
      pen.fillText(row.unit, row === rows[0] ? 0 : 8, row.top + 13);
      drawRow(row);
    }
    byId("range").textContent = `${time(from, 4)} to ${time(to, 4)}`;
  }

  function show(start, length) {
    from = Math.min(Math.max(start, 0), whole - length);
    to = from + length;
    draw();
  }
  function zoom(factor, centre = (from + to) / 2) {
    const length = Math.min(Math.max((to - from) * factor, SHORTEST), whole);
    show(centre - ((centre - from) * length) / (to - from), length);
  }
  const move = (share) => show(from + share * (to - from), to - from);

  function explain(pointer) {
    const [tip, y, ns] = [byId("tip"), pointer.clientY - canvas.getBoundingClientRect().top, timeAt(pointer)];
    const row = rows.find((each) => y >= each.top && y < each.top + ROW);
    const slack = (to - from) / width();
    const inLane = (event) => row.lanes === 1 || event[4] === Math.floor(((y - row.top) / ROW) * row.lanes);
    const under = (first) => row?.events.findLast((it) => inLane(it) && it[first] - slack <= ns && ns <= it[first + 1] + slack);
    const event = ns >= from && (under(2) ?? under(0));
    tip.hidden = !event;
    if (!event) return;
    const [index, ...texts] = instructions[event[5]];
    const [opcode, text, source] = texts.map((position) => strings[position]);
    const unit = row.unit === "critical" ? UNITS[event[4]] : row.unit;
    tip.textContent = [`${unit} ${index}: ${time(event[1] - event[0])} from ${time(event[0], 6)}`, text || opcode, source].join("\n").trim();
    tip.style.left = `${Math.max(0, Math.min(pointer.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${pointer.clientY + 16}px`;
  }

  let grabbed = null;
  canvas.onpointerdown = (event) => {
    grabbed = timeAt(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointerup = canvas.onpointercancel = () => (grabbed = null);
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onpointermove = (event) => (grabbed === null ? explain(event) : show(from + grabbed - timeAt(event), to - from));
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX / width());
    else zoom(1.002 ** (event.deltaY * (event.deltaMode ? 30 : 1)), timeAt(event));
  };
  const keys = { "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), ArrowLeft: () => move(-0.2), ArrowRight: () => move(0.2) };
  canvas.onkeydown = (event) => keys[event.key]?.();
  [byId("in").onclick, byId("out").onclick, byId("all").onclick] = [keys["+"], keys["-"], () => show(0, whole)];
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  draw();
}

headline();
tables();
roofline();
timeline();
