"use strict";
// A chapter is a tree of steps. The outline lists those whose folds are open, and one is current.
// Text from the trace is only ever set as text. The drawings alone are HTML, escaped by ref3d.

const chapters = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
let chapter, visible, current, player;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(byId("mesh").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const ancestors = (step) => (step.parent ? [...ancestors(step.parent), step.parent] : []);

// ---- The tree

// Number the steps, and give each the memory of every rank once it is over.
function prepare() {
  let order = 0;
  let held = {};
  chapter.peak = 1;
  function visit(step, parent) {
    Object.assign(step, { parent, order: order++, open: step.kind === "step" });
    held = { ...held, ...step.memory };
    step.children.forEach((child) => visit(child, step));
    step.held = held;
    for (const kinds of Object.values(step.memory)) {
      chapter.peak = Math.max(chapter.peak, sum(Object.values(kinds)));
    }
  }
  chapter.steps.forEach((step) => visit(step, null));
}

function unfold() {
  const list = (steps) => steps.flatMap((step) => [step, ...(step.open ? list(step.children) : [])]);
  visible = list(chapter.steps);
  byId("slider").max = Math.max(0, visible.length - 1);
  byId("outline").replaceChildren(...visible.map(outlineEntry));
}

function outlineEntry(step) {
  const handle = element("span", "", step.children.length ? (step.open ? "▾" : "▸") : "");
  const sends = step.arrows.length && !step.children.length;
  step.entry = element("li", sends ? "sends" : "", handle, step.title);
  step.entry.style.paddingLeft = `${6 + 12 * ancestors(step).length}px`;
  step.entry.onclick = (event) => {
    if (event.target === handle || step === current) setOpen(step, !step.open);
    show(step);
  };
  return step.entry;
}

function setOpen(step, open) {
  step.open = open && step.children.length > 0;
  unfold();
}

function move(by) {
  show(visible[visible.indexOf(current) + by] ?? current);
}

function descend() {
  if (!current?.children.length) return;
  setOpen(current, true);
  show(current.children[0]);
}

function ascend() {
  const fold = current?.open ? current : current?.parent;
  if (!fold) return;
  setOpen(fold, false);
  show(fold);
}

function play(on) {
  clearInterval(player);
  player = on ? setInterval(() => (current === visible.at(-1) ? play(false) : move(1)), 1200) : null;
  byId("play").textContent = on ? "Pause" : "Play";
}

// ---- The panels

function show(step) {
  current?.entry?.classList.remove("current");
  current = step;
  const position = visible.indexOf(step);
  byId("slider").value = position;
  byId("count").textContent = `${position + 1} / ${visible.length}`;
  byId("sentence").textContent = step?.sentence ?? "This run made no call that a trace records.";
  byId("path").textContent = step ? [...ancestors(step), step].map((s) => s.title).join(" › ") : "";
  step?.entry.classList.add("current");
  if (step) keepInView(step.entry);
  showSource(step?.lines ?? []);
  showTensors(step?.inputs ?? [], step?.outputs ?? []);
  showMesh(step?.ranks ?? [], step?.arrows ?? []);
  showMemory((step?.open ? step.children[0].held : step?.held) ?? {});
  showPipeline(step);
}

// scrollIntoView would also scroll the notebook around this page.
function keepInView(entry) {
  const list = byId("outline");
  const top = entry.offsetTop - list.offsetTop;
  list.scrollTop = Math.max(Math.min(list.scrollTop, top - 40), top + 60 - list.clientHeight);
}

// The first line is shown among its neighbours. Any others are the calls that led to it.
function showSource(lines) {
  const parts = lines.flatMap(([file, line], index) => {
    const source = chapter.sources[file] ?? {};
    if (index) {
      const call = `called from ${file.split("/").at(-1)}:${line}: ${String(source[line] ?? "").trim()}`;
      return [element("div", "code caller", element("div", "", call))];
    }
    const near = Object.entries(source).filter(([number]) => Math.abs(number - line) <= 2);
    const rows = near.map(([number, text]) =>
      element("div", Number(number) === line ? "running" : "", `${number.padStart(4)}  ${text}`),
    );
    return [element("div", "file", file), element("div", "code", ...rows)];
  });
  byId("source").replaceChildren(...parts);
}

function showTensors(inputs, outputs) {
  const figure = (index) => Object.assign(element("div", ""), { innerHTML: chapter.figures[index] });
  const arrow = inputs.length && outputs.length ? [element("div", "becomes", "→")] : [];
  byId("tensors").replaceChildren(...inputs.map(figure), ...arrow, ...outputs.map(figure));
}

// Ranks stand in a ring; or, with several axes, in a grid whose columns are the second axis.
function places() {
  const count = chapter.colours.length;
  const sizes = chapter.mesh.map(([, ranks]) => ranks);
  const isGrid = sizes.length > 1 && sizes.reduce((a, b) => a * b) === count;
  const inner = count / sizes[0] / sizes[1];
  const radius = count === 1 ? 0 : Math.max(90, 9 * count);
  return chapter.colours.map((_, rank) => {
    if (!isGrid) {
      const angle = (2 * Math.PI * rank) / count - (count === 2 ? Math.PI : Math.PI / 2);
      return { x: radius * Math.cos(angle), y: radius * Math.sin(angle), label: "" };
    }
    const at = sizes.map((n, axis) => Math.floor(rank / sizes.slice(axis + 1).reduce((a, b) => a * b, 1)) % n);
    const depth = rank % inner; // further axes recede diagonally
    const label = chapter.mesh.map(([name], axis) => `${name} ${at[axis]}`).join(", ");
    return { x: at[1] * (110 + 45 * inner) + 75 * depth, y: at[0] * (80 + 35 * inner) + 52 * depth, label };
  });
}

function showMesh(active, arrows) {
  const at = places();
  const [xs, ys] = [at.map((p) => p.x), at.map((p) => p.y)];
  const [width, height] = [xs, ys].map((all) => Math.max(...all) - Math.min(...all) + 90);
  const spare = Math.max(0, 280 - width) / 2;
  const box = [Math.min(...xs) - 45 - spare, Math.min(...ys) - 45, width + 2 * spare, height];
  byId("mesh").setAttribute("viewBox", box.join(" "));
  const head = shape("marker", { id: "head", viewBox: "0 0 8 8", refX: 6, refY: 4, orient: "auto", markerWidth: 5, markerHeight: 5 });
  head.append(shape("path", { d: "M0 0L8 4L0 8z", fill: "#b3401a" }));
  const nodes = at.map(({ x, y, label }, rank) =>
    shape(
      "g",
      { class: active.includes(rank) ? "" : "resting" },
      shape("title", {}, `rank ${rank} ${label}`),
      shape("circle", { cx: x, cy: y, r: 17, fill: chapter.colours[rank], stroke: "#1c2128" }),
      shape("text", { x, y }, rank),
    ),
  );
  const curves = arrows.slice(0, 400).map(([src, dst, bytes]) => curve(at[src], at[dst], bytes));
  const labels = arrows.length <= 8 ? curves.map((each) => each.label) : [];
  byId("mesh").replaceChildren(head, ...curves.map((each) => each.path), ...nodes, ...labels);
}

// It bows to one side, so that the arrow coming back has room.
function curve(from, to, bytes) {
  const length = Math.hypot(to.x - from.x, to.y - from.y) || 1;
  const [dx, dy] = [(to.x - from.x) / length, (to.y - from.y) / length];
  const point = (along, aside) => [from.x + dx * along + dy * aside, from.y + dy * along - dx * aside];
  const d = `M${point(18, 6)} Q${point(length / 2, 20)} ${point(length - 20, 6)}`;
  const [x, y] = point(length * 0.45, 25);
  return {
    path: shape("path", { d, class: "arrow", "marker-end": "url(#head)" }, shape("title", {}, size(bytes))),
    label: shape("text", { x, y, class: "bytes" }, size(bytes)),
  };
}

function rankLabel(rank) {
  const label = element("span", "rank", `rank ${rank}`);
  label.style.background = chapter.colours[rank];
  return label;
}

function showMemory(held) {
  const kinds = new Set();
  const rows = chapter.colours.map((_, rank) => {
    const own = Object.entries(held[rank] ?? {}).filter(([, bytes]) => bytes > 0);
    const bars = own.map(([kind, bytes]) => {
      kinds.add(kind);
      const bar = Object.assign(element("div", kind), { title: `${kind}: ${size(bytes)}` });
      bar.style.width = `${(100 * bytes) / chapter.peak}%`;
      return bar;
    });
    const total = element("span", "amount", size(sum(own.map(([, bytes]) => bytes))));
    return element("div", "row", rankLabel(rank), element("div", "track", ...bars), total);
  });
  byId("held").hidden = chapter.peak === 1; // a program of plain arrays
  byId("memory").replaceChildren(...rows);
  byId("kinds").replaceChildren(...[...kinds].map((kind) => element("span", "", element("i", kind), kind)));
}

// The timeline of the training step that the current step belongs to. Grey is the bubble.
function showPipeline(step) {
  const line = step ? [...ancestors(step), step] : [];
  const actions = line[0]?.children.filter((child) => child.action) ?? [];
  byId("pipeline").hidden = !actions.length;
  if (!actions.length) return;
  // As scheduled, the ranks of one stage share a row. As measured, each has its own.
  const spans = actions.flatMap((each) => {
    const { ideal, measured } = each.action;
    const ranks = Object.keys(measured);
    const rows = byId("clock").value === "ideal" ? [[ranks, ideal]] : ranks.map((r) => [[r], measured[r]]);
    return rows.map(([row, [start, end]]) => ({ each, row: row.join(", "), start, end }));
  });
  const first = -largest(spans.map((span) => -span.start));
  const length = largest(spans.map((span) => span.end)) - first || 1;
  const rows = [...new Set(spans.map((span) => span.row))].sort((a, b) => parseInt(a) - parseInt(b));
  const tracks = new Map(rows.map((row) => [row, element("div", "track")]));
  for (const { each, row, start, end } of spans) {
    const state = line.includes(each) ? "current" : each.order > step.order && step.parent ? "later" : "";
    const block = element("div", `action ${each.action.name[0]} ${state}`, each.action.name);
    block.style.left = `${(100 * (start - first)) / length}%`;
    block.style.width = `${(100 * (end - start)) / length}%`;
    block.title = each.title;
    block.onclick = () => (setOpen(line[0], true), show(each));
    tracks.get(row).append(block);
  }
  const busy = sum(spans.map((span) => span.end - span.start)) / (length * tracks.size);
  byId("bubble").textContent = `grey is the bubble: ${Math.round(100 * (1 - busy))}% of the time`;
  const label = (row) => (row.includes(",") ? element("span", "rank", `ranks ${row}`) : rankLabel(row));
  byId("timeline").replaceChildren(...rows.map((row) => element("div", "row", label(row), tracks.get(row))));
}

// ---- The controls

function openChapter(index) {
  play(false);
  chapter = chapters[index];
  document.title = `${chapter.title} · ref3d`;
  byId("cut").hidden = !chapter.cut;
  byId("axes").textContent = chapter.mesh.map(([name, ranks]) => `${name}=${ranks}`).join(" × ");
  prepare();
  unfold();
  show(visible[0]);
}

const keys = {
  ArrowRight: () => move(1),
  ArrowLeft: () => move(-1),
  ArrowDown: descend,
  ArrowUp: ascend,
  Home: () => show(visible[0]),
  End: () => show(visible.at(-1)),
  " ": () => play(!player),
};
document.onkeydown = (event) => {
  if (!(event.key in keys) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  document.activeElement?.blur(); // or a button would act on the space bar too
  keys[event.key]();
};
byId("back").onclick = keys.ArrowLeft;
byId("forward").onclick = keys.ArrowRight;
byId("play").onclick = keys[" "];
byId("slider").oninput = (event) => show(visible[event.target.value]);
byId("clock").onchange = () => showPipeline(current);
byId("chapter").append(...chapters.map((each) => element("option", "", each.title)));
byId("chapter").onchange = (event) => openChapter(event.target.selectedIndex);
openChapter(0);
