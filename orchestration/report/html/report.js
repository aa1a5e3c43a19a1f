const LIGHT = { paper: "#ffffff", ink: "#1c1e21" };
const PRINTED_WIDTH = 700; // A4 and Letter, less the margins
const charts = [...document.querySelectorAll(".chart")];
const drawn = new Set();
let openedForPrint = null;

function draw(chart) {
  const { data, layout } = structuredClone(figures[chart.dataset.figure]);
  const page = getComputedStyle(document.body);
  // The background is opaque, so that a downloaded chart can be read wherever it is put.
  const { paper, ink } = openedForPrint ? LIGHT : { paper: page.backgroundColor, ink: page.color };
  const width = openedForPrint ? PRINTED_WIDTH : chart.clientWidth;
  if (!width) return;
  const names = data.filter((trace) => trace.name && trace.showlegend !== false).map((trace) => trace.name);
  const perLine = Math.max(1, Math.floor((width - 70) / (50 + 7 * Math.max(0, ...names.map((name) => name.length)))));
  let height = 310 + 20 * Math.ceil(names.length / perLine);
  // With fixed axes, a swipe over a chart scrolls the page.
  const axis = { gridcolor: "#8883", zerolinecolor: "#8886", automargin: true, fixedrange: true };
  if (data[0].type === "heatmap") {
    const [grid] = data, column = (width - 180) / grid.x.length;
    const isSideways = column < 7 * Math.max(...grid.x.map((name) => name.length));
    height = Math.max(340, (isSideways ? 200 : 60) + 18 * grid.y.length);
    layout.xaxis.tickangle = isSideways ? -90 : 0;
    grid.showscale = column < 24;
    grid.colorbar = { thickness: 8, outlinewidth: 0, xpad: 2 };
    if (grid.showscale) delete grid.texttemplate;
  }
  Plotly.newPlot(chart, data, {
    width,
    height,
    margin: { t: 24, r: 12, b: 45, l: 50 },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { family: "system-ui, sans-serif", size: 12, color: ink },
    dragmode: false,
    showlegend: names.length > 0,
    legend: { orientation: "h", x: 0, yref: "container", y: 0, yanchor: "bottom", maxheight: height - 250 },
    ...layout,
    annotations: layout.annotations?.map((label) => ({ ...label, bgcolor: paper })),
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displaylogo: false, modeBarButtons: [["toImage"]] });
  drawn.add(chart);
}

// Charts are drawn when they come near the window, so that a report of hundreds opens at once.
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    if (!drawn.has(target)) draw(target);
  }
}, { rootMargin: "400px" });

function drawAgain() {
  if (openedForPrint) return;
  drawn.clear();
  observer.disconnect();
  charts.forEach((chart) => observer.observe(chart));
}

drawAgain();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAgain);
let drawnForWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnForWidth) drawAgain(); // a phone also resizes as its address bar comes and goes
  drawnForWidth = innerWidth;
});

addEventListener("beforeprint", () => {
  openedForPrint ??= [...document.querySelectorAll("details:not([open], .screen-only)")];
  for (const details of openedForPrint) details.open = true;
  charts.forEach(draw);
});
addEventListener("afterprint", () => {
  for (const details of openedForPrint ?? []) details.open = false;
  openedForPrint = null;
  drawAgain();
});

// A page that is opened inside a store names that store, which may be a copy of the one that it was saved in.
if (location.protocol === "file:" && location.pathname.endsWith(`/${savedAt.file}`) && !location.host) {
  const store = decodeURIComponent(location.pathname.slice(0, -savedAt.file.length - 1));
  const quoted = /^[\w@%+=:,./-]+$/.test(store) ? store : `'${store.replaceAll("'", `'"'"'`)}'`;
  for (const command of document.querySelectorAll(".command")) {
    command.textContent = command.textContent.replace(` --store ${savedAt.store} `, () => ` --store ${quoted} `);
  }
}

// A line may break between a command's words, and never at the hyphens of an option.
for (const command of document.querySelectorAll(".command")) {
  const words = command.textContent.split(/(\s+)/);
  command.replaceChildren(...words.map((word, number) => (
    number % 2 ? word : Object.assign(document.createElement("span"), { textContent: word }))));
}

for (const button of document.querySelectorAll(".sortable th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement, body = header.closest("table").tBodies[0];
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.children) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    body.append(...[...body.rows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
      if (a.dataset.value === undefined) return sign * a.textContent.localeCompare(b.textContent);
      const missing = (a.dataset.value === "") - (b.dataset.value === "");
      return missing || sign * (a.dataset.value - b.dataset.value);
    }));
  });
}
