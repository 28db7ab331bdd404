// Draws GET /status. The server decides what counts as a problem, so `kvconductor status` agrees with this page.

const REFRESH_MS = 2000;
const FIRST_ROWS = 20;
const TIERS = { npu: "Device", cpu: "CPU", disk: "Disk" };

const count = (number) => number.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (share) => (share === null ? "–" : `${Math.round(share * 100)}%`);
const duration = (seconds) =>
  seconds === null ? "–"
  : seconds < 1e-3 ? `${compact(seconds * 1e6)} µs`
  : seconds < 1 ? `${compact(seconds * 1e3)} ms`
  : `${compact(seconds)} s`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const blocksOf = (worker) => sum(Object.values(worker.blocks));
const dot = (colour) => h("span", { class: `dot ${colour}` });
const legend = (colour, label) => h("span", { class: "faint" }, dot(colour), label);
const clipped = (text) => h("div", { title: text }, text);
const tile = (label, value, note) => h("div", { class: "card" },
  h("span", { class: "faint" }, label), h("b", {}, value), h("span", { class: "faint" }, note));

function tiles({ workers, recent }) {
  const streams = workers.flatMap((worker) => worker.streams);
  const pools = workers.filter((worker) => worker.role !== "worker").length;
  const live = streams.filter((stream) => stream.state === "live").length;
  const onDevice = sum(workers.map((worker) => worker.blocks.npu));
  return [
    tile("Workers", count(workers.length - pools), pools ? `and ${count(pools)} pool${pools > 1 ? "s" : ""}` : "no pools"),
    tile("Live streams", count(live), `of ${count(streams.length)}`),
    tile("Blocks", compact(sum(workers.map(blocksOf))), `${compact(onDevice)} on devices`),
    tile("Queries a second", compact(recent.queries_per_second), "over the last minute"),
    tile("Hit rate", percent(recent.hit_rate), `${percent(recent.token_hit_rate)} of tokens`),
    tile("Mean latency", duration(recent.mean_seconds), recent.p99_under_seconds ? `99% under ${duration(recent.p99_under_seconds)}` : "in the index"),
  ];
}

const finding = ({ severity, title, remedy, subjects, count: total }) =>
  h("section", { class: `card finding ${severity}` },
    h("h2", {}, title),
    h("p", {}, remedy),
    total > 0 && h("p", { class: "faint" },
      subjects.join(", "), total > subjects.length && ` and ${count(total - subjects.length)} more`));

// A series is [key in a sample, label, colour]. A sample without queries breaks the line.
function chart(title, history, series, format, top) {
  const [width, height, left, above, below] = [540, 140, 52, 12, 20];
  const end = history.at(-1)?.time ?? 0;
  const span = Math.max(60, end - (history[0]?.time ?? 0));
  const x = (time) => width - 2 - ((end - time) / span) * (width - 2 - left);
  const y = (value) => height - below - (value / top) * (height - below - above);
  const path = (key) => history.map((sample, index) => sample[key] === null ? ""
    : `${history[index - 1]?.[key] == null ? "M" : "L"}${x(sample.time)} ${y(sample[key])}h0`).join("");
  return h("section", { class: "card" },
    h("div", { class: "row" }, h("h2", {}, title), series.map(([, label, colour]) => legend(colour, label))),
    h("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
      [0, top / 2, top].map((value) => [
        h("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
        h("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
      ]),
      h("text", { x: left, y: height - 3 }, span < 120 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`),
      h("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"),
      series.map(([key, , colour]) => h("path", { class: colour, d: path(key) }))));
}

// A round number at or above every sample's value, for the top of a chart.
function ceiling(history, key, least) {
  const highest = Math.max(least, ...history.map((sample) => sample[key]));
  const step = 10 ** Math.floor(Math.log10(highest));
  return Math.ceil(highest / step) * step;
}

function charts({ history }) {
  return [
    chart("Hit rate", history, [["hit_rate", "queries", "npu"], ["token_hit_rate", "tokens", "cpu"]], percent, 1),
    chart("Query latency", history, [["mean_seconds", "mean, in the index", "npu"]], duration, ceiling(history, "mean_seconds", 1e-5)),
  ];
}

// One rectangle for each tier. `place(start, size)` positions it; both are shares of the fullest worker's blocks.
function stacked(worker, most, place) {
  let end = 0;
  return Object.keys(TIERS).filter((tier) => worker.blocks[tier]).map((tier) => {
    const size = worker.blocks[tier] / most;
    end += size;
    return h("rect", { class: tier, ...place(end - size, size) });
  });
}

// A column for each worker, with its health below. It shows all of a fleet that is too long for the table.
function fleet(workers, most) {
  const width = workers.length > 150 ? 1 : 0.8;
  return h("svg", { class: "fleet", viewBox: `0 0 ${workers.length} 1.14`, preserveAspectRatio: "none", "shape-rendering": "crispEdges" },
    workers.map((worker, x) => h("g", {},
      h("title", {}, `${worker.name}: ${count(blocksOf(worker))} blocks`),
      stacked(worker, most, (start, height) => ({ x, width, y: 1 - start - height, height })),
      h("rect", { class: worker.health, x, width, y: 1.05, height: 0.09 }))));
}

function workerTable(workers, most) {
  const perStream = (content) => (worker) => worker.streams.map(content);
  const figure = (label, value) => [label, perStream((stream) => h("div", {}, value(stream))), "number"];
  const state = (stream) => h("div", { title: stream.endpoint }, dot(stream.health), stream.summary);
  const bar = (worker) => h("svg", { class: "bar", viewBox: "0 0 1 1", preserveAspectRatio: "none" },
    stacked(worker, most, (x, width) => ({ x, width, height: 1 })));
  return table([
    ["Worker", (worker) => clipped(worker.name)],
    ["Model", (worker) => clipped(worker.model_name)],
    ["Blocks", bar, "wide"],
    ...Object.entries(TIERS).map(([tier, label]) => [label, (worker) => count(worker.blocks[tier]), "number"]),
    ["Stream", (worker) => (worker.streams.length ? worker.streams.map(state) : h("div", { class: "faint" }, "fed over HTTP"))],
    figure("Last batch", (stream) => (stream.last_seq === null ? "–" : count(stream.last_seq))),
    figure("Gaps", (stream) => count(stream.gaps)),
    figure("Skipped", (stream) => count(sum(Object.values(stream.skipped)))),
  ], workers);
}

// Only a gateway's report has the section that the next three functions draw.
function gatewayTiles({ engines, engines_up, open_requests, recent }) {
  return [
    tile("Engines up", count(engines_up), `of ${count(engines)}`),
    tile("Requests a second", compact(recent.requests_per_second), "over the last minute"),
    tile("Open requests", count(open_requests), "being relayed now"),
    tile("First token", duration(recent.first_token_seconds), "mean, when streamed"),
    tile("Cached tokens", percent(recent.actual_hit_rate), `${percent(recent.predicted_hit_rate)} predicted`),
    tile("Failures", count(recent.failures), `${count(recent.retries)} sent again`),
  ];
}

function gatewayCharts({ history }) {
  const hits = [["predicted_hit_rate", "predicted", "predicted"], ["actual_hit_rate", "reported by the engines", "npu"]];
  return [
    chart("Cached tokens", history, hits, percent, 1),
    chart("Time to first token", history, [["first_token_seconds", "mean", "npu"]], duration, ceiling(history, "first_token_seconds", 1e-3)),
  ];
}

function gatewayTable(workers) {
  const figure = (label, key, format) => [label, (worker) => format(worker[key]), "number"];
  const fullness = ({ cached_tokens: held, cache_tokens: size }) => percent(held !== null && size ? held / size : null);
  return table([
    ["Worker", (worker) => h("div", { title: worker.url }, worker.name)],
    ["Model", (worker) => clipped(worker.model_name)],
    ["State", (worker) => h("div", {}, dot(worker.state === "up" ? "ok" : "error"), worker.state)],
    ["Events", (worker) => h("div", {}, dot(worker.events === "followed" ? "ok" : "warning"), worker.events)],
    figure("Open", "open_requests", count),
    figure("Requests", "requests", count),
    figure("Failures", "failures", count),
    figure("First token", "first_token_seconds", duration),
    figure("Predicted hits", "predicted_hit_rate", percent),
    figure("Actual hits", "actual_hit_rate", percent),
    ["Cache used", fullness, "number"],
  ], workers);
}

const parts = {
  tiles: h("div", { class: "tiles" }),
  findings: h("div", { class: "stack", id: "findings" }),
  charts: h("div", { class: "charts" }),
  workers: h("div", { id: "workers" }),
  relayed: h("div", { id: "relayed" }),
  filter: h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter workers" }),
  more: h("button", {}),
};
let report;
let showAll = false;

function drawWorkers() {
  const isWanted = (text) => text.toLowerCase().includes(parts.filter.value.toLowerCase());
  const workers = report.workers.filter((worker) =>
    [worker.name, worker.model_name, ...worker.streams.flatMap((stream) => [stream.endpoint, stream.summary])]
      .some(isWanted));
  const most = Math.max(1, ...workers.map(blocksOf));
  const isLong = workers.length > FIRST_ROWS;
  parts.workers.replaceChildren(
    isLong ? fleet(workers, most) : "",
    workerTable(showAll ? workers : workers.slice(0, FIRST_ROWS), most));
  const relayed = (report.gateway?.workers ?? []).filter((worker) =>
    [worker.name, worker.url, worker.model_name, worker.state, worker.events].some(isWanted));
  parts.relayed.replaceChildren(gatewayTable(showAll ? relayed : relayed.slice(0, FIRST_ROWS)));
  const rows = Math.max(workers.length, relayed.length);
  parts.more.hidden = rows <= FIRST_ROWS;
  parts.more.textContent = showAll ? `Show the first ${FIRST_ROWS}` : `Show all ${count(rows)}`;
}

function draw() {
  const { gateway } = report;
  if (!main.hasChildNodes()) {
    const relayed = h("section", { class: "card" },
      h("div", { class: "row" }, h("h2", {}, "Requests by worker"), h("span", { class: "faint" }, "since the start"), parts.filter),
      parts.relayed);
    const blocks = h("section", { class: "card" },
      h("div", { class: "row" },
        h("h2", {}, "Workers and pools"), Object.entries(TIERS).map(([tier, label]) => legend(tier, label)), !gateway && parts.filter),
      parts.workers, parts.more);
    main.append(parts.tiles, parts.findings, parts.charts, ...(gateway ? [relayed] : []), blocks);
  }
  parts.tiles.replaceChildren(...(gateway ? gatewayTiles(gateway) : tiles(report)));
  parts.findings.replaceChildren(...report.findings.map(finding));
  parts.charts.replaceChildren(...(gateway ? gatewayCharts(gateway) : charts(report)));
  drawWorkers();
}

function showVerdict(colour, text) {
  Object.assign(byId("verdict"), { className: `pill ${colour}`, textContent: text, hidden: false });
}

parts.filter.oninput = drawWorkers;
parts.more.onclick = () => {
  showAll = !showAll;
  drawWorkers();
};

for (;;) {
  const fresh = await fetchJson("status").catch((error) => showVerdict("error", `No answer: ${error.message}`));
  main.classList.toggle("stale", !fresh);
  if (fresh) {
    report = fresh;
    showVerdict(report.health, report.verdict);
    draw();
  }
  // A tab in the background asks for nothing.
  do await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  while (document.hidden);
}
