// Draws each figure of the page from the JSON inside it, and again when the width or theme changes.

const drawn = [...document.querySelectorAll(".table")].map((box) => new Table(box));
const drawAll = () => drawn.forEach((each) => each.draw());
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function chartOf(figure) {
  const content = JSON.parse(figure.firstElementChild.textContent);
  const Kind = content.spans ? Timeline : content.choice ? Choice : content.curves ? Curves : Chart;
  return new Kind(figure, content);
}

async function showAll() {
  drawAll();
  for (const figure of document.querySelectorAll("figure")) {
    const chart = chartOf(figure);
    await chart.show();
    drawn.push(chart);
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint what is ready
  }
  document.body.dataset.ready = "true";
}

async function copy(button) {
  const source = button.parentElement.querySelector(button.dataset.copies);
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served without HTTPS has no clipboard.
    source.closest("details")?.setAttribute("open", "");
    getSelection().selectAllChildren(source);
    button.textContent = "Selected: copy it";
  }
  setTimeout(() => (button.textContent = label), 2000);
}

for (const button of document.querySelectorAll("[data-copies]")) button.onclick = () => copy(button);

document.querySelector("#theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  drawAll();
};
prefersDark.onchange = matchMedia("print").onchange = drawAll;

let [drawnWidth, resizing] = [document.body.clientWidth, 0];
new ResizeObserver(() => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  clearTimeout(resizing);
  resizing = setTimeout(drawAll, 100);
}).observe(document.body);

showAll();
