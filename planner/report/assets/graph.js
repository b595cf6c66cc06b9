// Drawing the graph's rows, and moving through them. Only the rows near the window exist as elements.

const ROW = 28;
const OVERSCAN = 60;
const MOST_GUTTER = 190;

const graph = { element: $("#graph"), trees: new Map(), open: new Map(), pass: "forward", active: 0 };

function relayOut() {
  if (!graph.trees.has(graph.pass)) graph.trees.set(graph.pass, treeOf(graph.pass));
  graph.tree = graph.trees.get(graph.pass);
  Object.assign(graph, layOut(graph.tree, graph.open));
  graph.active = Math.max(0, Math.min(graph.active, graph.rows.length - 1));
  graph.element.firstChild.style.height = `${graph.rows.length * ROW}px`;
  for (const button of $("#passes").children) button.setAttribute("aria-pressed", button.value === graph.pass);
  paint();
}

function paint() {
  const { element, rows, lanes } = graph;
  graph.top = Math.floor(element.scrollTop / ROW);
  const [first, last] = [Math.max(0, graph.top - OVERSCAN), graph.top + 2 * OVERSCAN];
  const pitch = Math.min(18, MOST_GUTTER / lanes);
  const x = (lane) => 20 + lane * pitch;
  const y = (index) => (index + 0.5) * ROW;

  function edgePath({ lane, stops: [start, ...ends], placement }) {
    const bend = (index, side) => `M${x(rows[index].lane)} ${y(index)}Q${x(lane)} ${y(index)} ${x(lane)} ${y(index + side)}`;
    const trunk = `${bend(start, 0.5)}V${y(ends.at(-1) - 0.5)}`;
    return svg(`path.edge.${tone(placement)}`, { d: trunk + ends.map((end) => bend(end, -0.5)).join("") });
  }

  const near = rows.slice(first, last);
  const gutter = x(lanes) + 2;
  const drawing = svg(
    "svg",
    { width: gutter, height: rows.length * ROW, "aria-hidden": true },
    graph.edges.filter(({ stops }) => stops[0] < last && stops.at(-1) >= first).map(edgePath),
    near.filter((row) => !row.isOpen).map((row) => marker(row, x(row.lane), y(row.index))),
  );
  fill(element.firstChild, near.map((row) => rowElement(row, gutter)), drawing);
  element.setAttribute("aria-activedescendant", `row-${graph.active}`);
}

function marker({ item, op, members }, x, y) {
  const square = (spec, side, turn = 0) =>
    svg(spec, { x: x - side / 2, y: y - side / 2, width: side, height: side, rx: 2, transform: `rotate(${turn} ${x} ${y})` });
  if (members) return square("rect.mark.module", 13);
  if (isReshard(item)) return square(item.sends ? "rect.mark.sends" : "rect.mark.tone-0", item.sends ? 10 : 7, 45);
  if (op) return svg(`circle.mark.${tone(op.writes[0].placement)}`, { cx: x, cy: y, r: 4 });
  return square(`rect.mark.source.${tone(item.placement)}`, 8);
}

function rowCells({ item, op, members, isOpen }) {
  const cells = (name, note, ...end) => [h("span.name", { title: name }, name), h("span.note", {}, note), ...end];
  if (members) {
    const total = (key) => sum(members, (member) => graph.tree.get(member)[key]);
    const { run } = members[0];
    const alike = isOpen && run.length > 1 ? `one of ${run.length} identical blocks, ${runLabel(run)}` : "";
    return [
      h("span.twist", { "aria-hidden": true }),
      cells(
        runLabel(members),
        members.length > 1 ? `${members.length} identical blocks` : alike,
        total("reshards") > 0 && h("span.badge", {}, `◆ ${counted(total("reshards"), "reshard")}`),
        h("span.figure", {}, duration(total("time"))),
      ),
    ];
  }
  if (isReshard(item)) {
    return cells(item.route, `${item.sends ? size(item.bytes) : "local"}, of ${item.tensor.name}`, chip(item.to), h("span.figure", {}, item.sends ? duration(item.time) : ""));
  }
  const placement = op ? op.writes[0].placement : item.placement;
  const others = op?.writes.slice(1).map(({ tensor }) => `with ${tensor.name}`) ?? [];
  const note = [op ? op.type : item.role, item.pinned && "pinned", ...others].filter(Boolean).join(", ");
  return cells(item.name, note, chip(placement), h("span.figure", {}, op?.time ? duration(op.time) : ""));
}

function rowElement(row, gutter) {
  const kind = row.members ? "group" : row.item.sends ? "reshard" : "";
  const attributes = {
    id: `row-${row.index}`,
    role: "treeitem",
    "aria-level": row.depth + 1,
    "aria-expanded": row.members && Boolean(row.isOpen),
    "aria-selected": !row.members && graph.rowOf.get(graph.selected) === row,
    onclick: () => activate(row),
  };
  const element = h(`div.row.${kind}.${row.index === graph.active ? "active" : ""}`, attributes, rowCells(row));
  Object.assign(element.style, { top: `${row.index * ROW}px`, paddingLeft: `${gutter + 14 * row.depth}px` });
  return element;
}

function activate(row) {
  graph.active = row.index;
  if (!row.members) return select(row.item, { fromGraph: true });
  const [member] = row.members;
  if (row.isOpen) graph.open.delete(member.run);
  else graph.open.set(member.run, member);
  relayOut();
  moveTo(graph.rows.findIndex((each) => each.members?.includes(member)));
}

function moveTo(index, margin = 1) {
  const { element } = graph;
  graph.active = Math.max(0, Math.min(index, graph.rows.length - 1));
  const room = Math.min(margin * ROW, element.clientHeight / 2);
  const [least, most] = [(graph.active + 1) * ROW + room - element.clientHeight, graph.active * ROW - room];
  element.scrollTop = Math.min(Math.max(element.scrollTop, least), most);
  paint();
}

/** Unfold whatever hides the tensor or reshard, and bring its row into the window. */
function reveal(item) {
  const op = anchorOf(item);
  graph.selected = item;
  graph.pass = op ? passOf(op.phase) : graph.pass;
  for (let module = op?.module; module; module = module.parent) graph.open.set(module.run, module);
  relayOut();
  moveTo(graph.rowOf.get(item)?.index ?? graph.active, 6);
}

function onGraphKey(event) {
  const row = graph.rows[graph.active];
  const page = Math.floor(graph.element.clientHeight / ROW) - 1;
  const parent = () => graph.rows.findLast((each) => each.index < row.index && each.depth < row.depth) ?? row;
  const step = (rows) => () => {
    moveTo(graph.active + rows);
    const { item } = graph.rows[graph.active];
    if (item) select(item, { fromGraph: true, keepFocus: true });
  };
  const action = {
    ArrowDown: step(1),
    ArrowUp: step(-1),
    PageDown: step(page),
    PageUp: step(-page),
    Home: step(-Infinity),
    End: step(Infinity),
    ArrowRight: () => (row.members && !row.isOpen ? activate(row) : step(1)()),
    ArrowLeft: () => (row.isOpen ? activate(row) : moveTo(parent().index)),
    Enter: () => (row.members ? activate(row) : select(row.item)),
    " ": () => activate(row),
  }[event.key];
  if (!row || !action || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
}

function showLegend() {
  const entry = (drawing, text) => h("li", {}, svg("svg", { width: 22, height: 14, "aria-hidden": true }, drawing), text);
  const line = (classes) => svg(`path.edge.${classes}`, { d: "M1 7h20" });
  fill(
    $("#legend"),
    entry(line("tone-0"), "replicated"),
    splits.map((split) => entry(line(toneOfSplit(split)), `split over ${axisNames([...split])}`)),
    entry(line("tone-0.pending"), "reduction pending"),
    entry(marker({ item: { route: "", sends: true } }, 11, 7), "reshard"),
  );
}

function startGraph() {
  const find = $("#find");
  const matches = () => [...named.keys()].filter((name) => name.toLowerCase().includes(find.value.trim().toLowerCase()));
  find.oninput = () => {
    const found = matches();
    find.setCustomValidity(found.length ? "" : "No tensor or op has this in its name.");
    fill($("#found"), found.slice(0, 20).map((value) => h("option", { value })));
  };
  find.onchange = () => {
    if (find.value && find.reportValidity()) select(named.get(find.value) ?? named.get(matches()[0]), { keepFocus: true });
  };

  const passButton = (value) => {
    const onclick = () => {
      Object.assign(graph, { pass: value, active: 0 }).element.scrollTop = 0;
      relayOut();
    };
    return h("button", { type: "button", value, onclick }, value[0].toUpperCase() + value.slice(1));
  };
  const passes = ["forward", "recompute", "backward"].filter((pass) => ops.some((op) => op.phase === pass));
  fill($("#passes"), passes.map(passButton)).hidden = passes.length < 2;
  $("#fold").onclick = () => {
    graph.open.clear();
    relayOut();
  };
  graph.element.onkeydown = onGraphKey;
  graph.element.onscroll = () => Math.abs(graph.element.scrollTop / ROW - graph.top) > OVERSCAN / 2 && paint();
  showLegend();
}
