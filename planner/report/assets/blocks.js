// A picture of which device holds which block of a tensor.

const MOST_BLOCKS = 8; // along each side; the middle of a longer side is left out

const pieces = (axes) => axes.reduce((product, axis) => product * mesh.shape[axis], 1);
const allAxes = range(mesh.shape.length);

/** The mesh coordinates of the `index`th device along these axes, major first. */
const coordinates = (axes, index) =>
  Object.fromEntries(axes.map((axis, at) => [axis, Math.floor(index / pieces(axes.slice(at + 1))) % mesh.shape[axis]]));

function deviceAt(position) {
  const index = allAxes.reduce((total, axis) => total * mesh.shape[axis] + position[axis], 0);
  return mesh.ids[index] ?? index;
}

/** A device's range along one dim, as a slice. Each axis splits the pieces of the one before it. */
function slice(extent, axes, position) {
  if (!axes.length) return ":";
  if (typeof extent !== "number") {
    return `piece ${1 + axes.reduce((total, axis) => total * mesh.shape[axis] + position[axis], 0)} of ${pieces(axes)}`;
  }
  let [start, stop] = [0, extent];
  for (const axis of axes) {
    const length = Math.ceil((stop - start) / mesh.shape[axis]);
    start = Math.min(start + position[axis] * length, stop);
    stop = Math.min(start + length, stop);
  }
  return `${start}:${stop}`;
}

/** The devices that differ from this position only along the free axes. */
function holders(position, free) {
  const total = pieces(free);
  const at = (index) => deviceAt({ ...position, ...coordinates(free, index) });
  const consecutive = !mesh.ids.length && at(total - 1) - at(0) === total - 1;
  if (total > 2 && consecutive) return `${at(0)}–${at(total - 1)}`;
  return total > 4 ? `${at(0)}, ${at(1)}, … ${at(total - 1)}` : range(total).map(at).join(", ");
}

function blocksPicture({ shape }, placement) {
  const splitDims = range(shape.length).filter((dim) => placement.dims[dim].length);
  const across = splitDims.at(-1) > 0 || shape.length === 1 ? splitDims.slice(-1) : [];
  const down = splitDims.filter((dim) => !across.includes(dim));
  const axesOf = (dims) => dims.flatMap((dim) => placement.dims[dim]);
  const free = allAxes.filter((axis) => !axesOf(splitDims).includes(axis));
  const side = (dims) => {
    const total = pieces(axesOf(dims));
    const shown = total > MOST_BLOCKS ? [...range(MOST_BLOCKS - 2), null, total - 1] : range(total);
    return shown.map((index) => index !== null && coordinates(axesOf(dims), index));
  };
  const sideLabel = (dims) => dims.map((dim) => `dim ${dim} by ${axisNames(placement.dims[dim])}`).join(", ");

  const caption = h("figcaption");
  const describe = (position) => {
    const ranges = shape.map((extent, dim) => slice(extent, placement.dims[dim], position));
    const [who, holds] = pieces(free) > 1 ? ["Devices", "hold"] : ["Device", "holds"];
    const pending = placement.partial.length > 0 && `, each a part of a ${placement.kind} over ${axisNames(placement.partial)}`;
    fill(caption, `${who} ${holders(position, free)} ${holds} `, splitDims.length ? h("code", {}, `[${ranges.join(", ")}]`) : "all of it", pending);
  };
  const block = (row, column) => {
    if (!row || !column) return h("span.gap", {}, "⋯");
    const position = { ...row, ...column };
    const empty = shape.some((extent, dim) => /^(\d+):\1$/.test(slice(extent, placement.dims[dim], position)));
    const show = () => describe(position);
    const attributes = { type: "button", tabindex: -1, onmouseenter: show, onfocus: show };
    return h(`button.block.${empty ? "empty" : ""}`, attributes, holders(position, free));
  };

  const [rows, columns] = [side(down), side(across)];
  const grid = h(`div.blocks.${tone(placement)}`, { role: "group", "aria-label": "The devices that hold each block" }, rows.map((row) => columns.map((column) => block(row, column))));
  grid.style.gridTemplateColumns = `repeat(${columns.length}, minmax(0, 1fr))`;
  grid.firstChild.tabIndex = 0;
  grid.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns.length, ArrowDown: columns.length }[event.key];
    if (!step) return;
    event.preventDefault();
    const cells = [...grid.children];
    const next = cells.indexOf(event.target) + step;
    cells[cells[next]?.matches(".gap") ? next + step : next]?.focus();
  };
  describe({ ...rows[0], ...columns[0] });
  return h("figure", {}, h("span.across", {}, sideLabel(across)), h("span.down", {}, sideLabel(down)), grid, caption);
}
