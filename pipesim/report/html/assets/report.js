// Draws each figure of the page from the JSON inside it.

const AXIS = { automargin: true, gridcolor: "#e6e9ed", zeroline: false, title: { standoff: 8 } };
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1f2328" },
    margin: { l: 56, r: 12, t: 32, b: 44 },
    title: { x: 0.5, font: { size: 13 } },
    legend: { orientation: "h", traceorder: "normal", yref: "container", y: 0, yanchor: "bottom" },
    hoverlabel: { bgcolor: "white", font: { color: "#1f2328" }, namelength: -1 },
    xaxis: AXIS,
    yaxis: AXIS,
  },
};
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: "reset",
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
  toImageButtonOptions: { scale: 2 },
};

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function draw(plot, { data, layout }) {
  const height = layout.height ?? 380;
  plot.style.height = `${height}px`;
  return Plotly.react(plot, data, { template: TEMPLATE, ...layout, height }, CONFIG);
}

function showChoice(figure, { choice, chosen }) {
  const menu = add(add(figure, "div", { className: "controls" }), "select", { ariaLabel: "Show" });
  const plot = add(figure, "div");
  for (const name of Object.keys(choice)) menu.add(new Option(name, name, false, name === chosen));
  menu.onchange = () => draw(plot, choice[menu.value]);
  return menu.onchange();
}

async function showAll() {
  for (const figure of document.querySelectorAll("figure")) {
    const chart = JSON.parse(figure.firstElementChild.textContent);
    if (chart.timeline) await new Timeline(figure, chart.timeline).show();
    else if (chart.choice) await showChoice(figure, chart);
    else await draw(add(figure, "div"), chart);
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint what is ready
  }
  document.body.dataset.ready = "true";
}

showAll();
