// The tables that webpage.py wrote, as objects that point at each other; and how their values are shown.

const plan = JSON.parse($("#plan").textContent);
const { overview, mesh, texts, placements } = plan;
const { summary } = overview;

const records = ({ columns, rows }) =>
  rows.map((row, index) => {
    const record = { index };
    columns.forEach((column, position) => (record[column] = row[position]));
    return record;
  });

const modules = records(plan.modules);
const tensors = records(plan.tensors);
const ops = records(plan.ops);
const reshards = records(plan.reshards);

for (const module of modules) {
  module.parent = modules[module.parent];
  module.run = modules[module.first].run ?? []; // its identical neighbours
  module.run.push(module);
}
for (const tensor of tensors) {
  Object.assign(tensor, {
    type: plan.types[tensor.type],
    placement: placements[tensor.placement],
    role: texts[tensor.role],
    readers: [],
    reshards: [],
  });
}
for (const op of ops) {
  const operand = ([tensor, placement]) => ({ tensor: tensors[tensor], placement: placements[placement] });
  Object.assign(op, {
    type: texts[op.type],
    phase: texts[op.phase],
    module: modules[op.module],
    reads: op.reads.map(operand),
    writes: op.writes.map(operand),
  });
  op.name ||= op.writes[0].tensor.name;
  for (const { tensor } of op.reads) tensor.readers.push(op);
  for (const { tensor } of op.writes) tensor.producer = op;
}
for (const reshard of reshards) {
  Object.assign(reshard, {
    tensor: tensors[reshard.tensor],
    from: placements[reshard.from],
    to: placements[reshard.to],
    route: texts[reshard.route],
    phase: texts[reshard.phase],
    consumers: reshard.consumers.map((op) => ops[op]),
  });
  reshard.tensor.reshards.push(reshard);
}
for (const remedy of plan.remedies) {
  remedy.reshards = remedy.reshards.map((index) => Object.assign(reshards[index], { remedy }));
}

const named = new Map(tensors.map((tensor) => [tensor.name, tensor])); // an op's name stands for its first output
for (const op of ops) if (!named.has(op.name)) named.set(op.name, op.writes[0].tensor);
const isReshard = (item) => "route" in item;

/** The steps from a pin to the tensor. */
function chain(last, axis) {
  const steps = [];
  for (let tensor = last; tensor; tensor = tensors[tensor.links[axis][1]]) {
    steps.push({ tensor, text: texts[tensor.links[axis][0]] });
  }
  return steps.reverse();
}

function scaled(value, units, step) {
  const power = units.slice(1).filter((_, index) => value >= step ** (index + 1)).length;
  const shown = value / step ** power;
  return `${shown >= 100 ? Math.round(shown) : Number(shown.toPrecision(3))} ${units[power]}`;
}

const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"], 1000);
const size = (bytes) => scaled(bytes, ["B", "KiB", "MiB", "GiB", "TiB"], 1024);
const percent = (part, whole) => (part > 0 && 100 * part < whole ? "under 1%" : `${Math.round((100 * part) / (whole || 1))}%`);
const shapeText = (shape) => shape.join(" × ") || "scalar";
const axisNames = (axes) => axes.map((axis) => mesh.names[axis] ?? `mesh dim ${axis}`).join("+");

// A placement's colour says which mesh dims split it. Its text, and a dash for what is pending, say the rest.
const TONES = 7;
const splitOf = (placement) => placement.dims.flat().sort();
const splits = [...new Set(placements.map((placement) => splitOf(placement).join("")))]
  .filter(Boolean)
  .sort((a, b) => a.length - b.length || a.localeCompare(b));
const toneOfSplit = (split) => `tone-${split ? 1 + (splits.indexOf(split) % TONES) : 0}`;
const tone = (placement) => toneOfSplit(splitOf(placement).join("")) + (placement.partial.length ? ".pending" : "");

function chip(placement) {
  const [dims] = placement.text.split(` pending ${placement.kind} over `);
  const pending = placement.partial.length ? ` ${placement.kind} over ${axisNames(placement.partial)}` : "";
  return h(`span.chip.${tone(placement)}`, { title: placement.text }, dims + pending);
}

const withCommands = (text) => text.split(/`(planner \w+)`/).map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));

/** A button that shows a tensor or a reshard. */
const link = (item, text = item.name) => h("button.link", { type: "button", onclick: () => select(item) }, text);
