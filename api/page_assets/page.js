// The form: load a model, plan it, and show the report. Documents stay text, so they are passed on byte for byte.

const MOST_SOURCES = 200;
const FIELD_OF = { "X-API-Key": "key", devices: "mesh", no_fit: "memory" };
const examples = JSON.parse($("#examples").textContent);

let model; // the chosen file, with its `graph` once the service has read it
let running; // the AbortController of the work in progress

class Refusal extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** An error that names no field is about a tensor, an op or the file, unless it is the service's own. */
function fieldOf({ code, where }, status) {
  const field = FIELD_OF[code] ?? FIELD_OF[where] ?? where;
  if (["mesh", "dim", "pin", "cluster", "memory", "train", "key"].includes(field)) return field;
  return [413, 422].includes(status) ? "model" : "form";
}

async function post(route, query, body, signal) {
  const key = $("#key").value.trim();
  const request = { method: "POST", body, signal, headers: key ? { "X-API-Key": key } : {} };
  const response = await fetch(`v1/${route}?${new URLSearchParams(query)}`, request);
  if (response.ok) return response.text();
  const { error } = await response.json().catch(() => ({}));
  if (!error) throw new Refusal(`The service answered ${response.status}. Try again.`, "form");
  if (response.status !== 401) throw new Refusal(error.message, fieldOf(error, response.status));
  $("#locked").hidden = false;
  throw new Refusal(key ? "The service refused this key." : "This service needs its API key.", "key");
}

/** Runs one piece of work in place of the last, and shows its error beside the field that caused it. */
async function attempt(status, work) {
  running?.abort();
  const { signal } = (running = new AbortController());
  for (const message of document.querySelectorAll(".error")) fill(message);
  for (const field of document.querySelectorAll("[aria-invalid]")) field.removeAttribute("aria-invalid");
  fill($("#status"), status);
  document.body.className = "busy";
  let done;
  try {
    done = await work(signal);
  } catch (error) {
    if (signal.aborted) return;
    const field = error.field ?? "form";
    fill($(`#${field}-error`), error.field ? error.message : `The request failed: ${error.message}`);
    $(`#${field}`).setAttribute("aria-invalid", true);
    $(`#${field}`).focus();
  }
  fill($("#status"), done);
  document.body.className = "";
}

function choose(file) {
  model = { file };
  showResult();
  fill($("#loaded"), h("b", {}, file.name));
  $("#sources").hidden = true;
  attempt(`Reading ${file.name}…`, read);
}

async function read(signal) {
  model.graph = await post("convert", { filename: model.file.name }, model.file, signal);
  const { mesh, dims = {}, tensors, ops } = JSON.parse(model.graph);
  const sources = tensors.filter((tensor) => tensor.shape && tensor.role !== "constant");
  fill($("#loaded"), h("b", {}, model.file.name), h("span", {}, counted(ops.length, "op")));

  const shape = mesh?.shape ?? mesh ?? [];
  const symbols = sources.flatMap((tensor) => tensor.shape).filter((size) => /^[a-z_]\w*$/i.test(size));
  suggest("mesh", shape.map((size, axis) => (mesh.dim_names ? `${mesh.dim_names[axis]}=${size}` : size)).join(","));
  suggest("dim", Object.entries(dims).map((entry) => entry.join("=")).join(","));
  $("#dim").placeholder = [...new Set(symbols)].map((symbol) => `${symbol}=8`).join(",") || "the model has no symbols";
  showSources(sources);
}

/** Puts the model's own setting in a field, unless the user has typed one there. */
function suggest(name, value) {
  const field = $(`#${name}`);
  if (field.value === field.defaultValue) field.value = value;
  field.defaultValue = value;
}

/** The names to pin, with numbered layers as one glob. A click starts its pin. */
function showSources(sources) {
  const groups = Map.groupBy(sources, ({ name, shape }) => `${name.replace(/\.\d+\./g, ".*.")} ${shape.length}`);
  const entry = ([{ name, shape }, ...alike]) => {
    const glob = alike.length ? name.replace(/\.\d+\./g, ".*.") : name;
    const onclick = () => {
      $("#pin").value = `${$("#pin").value.trim()}\n${glob}=${shape.map(() => "_").join(",")}`.trim();
      $("#pin").focus();
    };
    return h("li", {}, h("button.link", { type: "button", onclick }, glob), h("span.muted", {}, shape.join("×")));
  };
  fill($("#sources ul"), [...groups.values()].slice(0, MOST_SOURCES).map(entry));
  $("#sources").hidden = !sources.length;
}

/** A field that still holds the model's own setting is not sent: the model may say more, such as process ids. */
function optionsFor(command) {
  const typed = ["mesh", "dim", ...(command === "auto" ? ["memory"] : [])].map((name) => $(`#${name}`));
  return [
    ...typed.filter((field) => field.value !== field.defaultValue).map((field) => [field.id, field.value.trim()]),
    ...$("#pin").value.split("\n").map((line) => ["pin", line.trim()]),
    ["cluster", $("#cluster").value],
    ["train", $("#train").checked && "true"],
  ].filter(([, value]) => value);
}

function showResult(plan, report) {
  for (const [id, text, type] of [["plan", plan, "application/json"], ["report", report, "application/octet-stream"]]) {
    const anchor = $(`#download-${id}`);
    URL.revokeObjectURL(anchor.href);
    if (text) anchor.href = URL.createObjectURL(new Blob([text], { type }));
  }
  $("#downloads").hidden = !plan;
  $("#welcome").hidden = Boolean(plan);
  // A new frame each time: Chromium may not lay out a sandboxed one that was hidden while it loaded.
  $("#report")?.remove();
  if (!report) return;
  const frame = h("iframe", { id: "report", title: "The plan's report", sandbox: "allow-scripts" });
  $("main").append(Object.assign(frame, { srcdoc: report }));
}

$("#form").onsubmit = (event) => {
  event.preventDefault();
  const command = event.submitter.value;
  attempt(command === "auto" ? "Searching…" : "Propagating…", async (signal) => {
    if (!model) throw new Refusal("Choose an example or a file first.", "model");
    try {
      if (!model.graph) await read(signal);
      const plan = await post(command, optionsFor(command), model.graph, signal);
      fill($("#status"), "Drawing the report…");
      showResult(plan, await post("report", {}, plan, signal));
    } catch (error) {
      if (!signal.aborted) showResult(); // the last plan must not pass for this form's
      throw error;
    }
    return "The plan is ready.";
  });
};

$("#example").onchange = ({ target: { value } }) => value && choose(new File([examples[value]], `${value}.json`));

function upload([file]) {
  if (!file) return;
  $("#example").value = "";
  choose(file);
}

$("#model").onchange = ({ target }) => {
  upload(target.files);
  target.value = ""; // so that the same file, once edited, can be chosen again
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  upload(event.dataTransfer.files);
};
