// A Plotly figure with its title, tools and legend, which are plain HTML around the plot.

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
const GLYPHS = { circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", "triangle-down": "▼", x: "✖" };
const NARROW_PIXELS = 560;
const MOST_NARROW_TICKS = 8;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Names come escaped, since Plotly reads tags in text.
function unescaped(text) {
  return text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

// A copy in which each colour such as `var(--ink)` has its value in the present theme.
function themed(figure) {
  const probe = add(document.body, "i", { hidden: true });
  const known = {};
  const resolved = (colour) => {
    probe.style.color = colour;
    return getComputedStyle(probe).color;
  };
  const copy = JSON.parse(JSON.stringify(figure), (key, value) =>
    key.endsWith("color") && value.startsWith?.("var(") ? (known[value] ??= resolved(value)) : value,
  );
  probe.remove();
  return copy;
}

function template() {
  const axis = { automargin: true, gridcolor: "var(--grid)", zeroline: false, ticks: "", ticklabelstandoff: 4, title: { standoff: 8, font: { size: 12 } } };
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "var(--ink)" },
    paper_bgcolor: "var(--paper)",
    plot_bgcolor: "var(--paper)",
    margin: { l: 36, r: 10, t: 12, b: 40 },
    hoverlabel: { bgcolor: "var(--paper)", bordercolor: "var(--slate)", font: { color: "var(--ink)" }, namelength: -1 },
    xaxis: axis,
    yaxis: axis,
  };
  return { layout };
}

function overlap(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

class Chart {
  constructor(figure, content) {
    this.content = content;
    this.controls = add(figure, "div", { className: "controls" });
    this.addControls();
    this.title = add(this.controls, "figcaption");
    this.plot = add(figure, "div", { className: "plot" });
    const footer = add(figure, "div", { className: "controls" });
    this.legend = add(footer, "div", { className: "legend" });
    this.addTools(add(footer, "div", { className: "tools" }));
    this.ranges = {};
    this.hiddenNames = new Set();
    // Plotly never sees a touch, so that a swipe scrolls the page, unless Pan is on.
    const leaveToPage = (event) => this.pans || event.stopPropagation();
    this.plot.addEventListener("touchstart", leaveToPage, { capture: true, passive: true });
    this.plot.addEventListener("mousedown", (event) => this.onPress(event), true);
  }

  addControls() {}

  // The data and layout to draw now.
  current() {
    return this.content;
  }

  addMenu(text, names, chosen) {
    const menu = add(add(this.controls, "label", { textContent: `${text} ` }), "select", { ariaLabel: text });
    for (const name of names) menu.add(new Option(name, name, false, name === chosen));
    menu.onchange = () => this.reset();
    return menu;
  }

  addTools(tools) {
    const tool = (textContent, title, onclick) => add(tools, "button", { textContent, title, onclick });
    tool("−", "Zoom out", () => this.zoom(2));
    tool("+", "Zoom in", () => this.zoom(0.5));
    this.panButton = tool("Pan", "Drag to move the view", () => {
      this.panButton.ariaPressed = !this.pans;
      this.draw();
    });
    this.panButton.ariaPressed = false;
    tool("Reset", "Show all of it", () => this.reset());
    tool("PNG", "Save as a picture", () => this.save());
  }

  get pans() {
    return this.panButton.ariaPressed === "true";
  }

  async show() {
    await this.draw();
    this.plot.on("plotly_relayout", (change) => {
      const moved = ["xaxis", "yaxis"].filter((axis) => Object.keys(change).some((key) => key.startsWith(axis)));
      for (const axis of moved) this.ranges[axis] = [...this.plot.layout[axis].range];
      if (moved.length) this.draw();
    });
  }

  onPress(event) {
    if (event.detail !== 2) return;
    event.stopPropagation();
    event.preventDefault();
    this.reset();
  }

  reset() {
    this.ranges = {};
    return this.draw();
  }

  zoom(factor) {
    const { range, minallowed = -Infinity, maxallowed = Infinity } = this.plot.layout.xaxis;
    const [middle, reach] = [(range[0] + range[1]) / 2, (factor * (range[1] - range[0])) / 2];
    this.ranges.xaxis = [Math.max(middle - reach, minallowed), Math.min(middle + reach, maxallowed)];
    return this.draw();
  }

  async draw() {
    const { data, layout } = themed(this.arranged());
    this.title.textContent = unescaped(layout.title?.text ?? "");
    this.drawLegend(data);
    this.plot.style.height = `${layout.height}px`;
    const react = (changes) => Plotly.react(this.plot, data, { ...layout, title: {}, ...changes }, CONFIG);
    await react();
    const smaller = (box) => ({ ...box, font: { size: 10 }, borderpad: 1 });
    if (this.boxesCollide()) await react({ annotations: layout.annotations.map(smaller) });
    if (this.boxesCollide()) await react({ annotations: [] });
  }

  arranged() {
    const { data, layout, narrow } = this.current();
    const [width, dragmode] = [this.plot.clientWidth, this.pans ? "pan" : "zoom"];
    const whole = { template: template(), height: 320, ...layout, width, dragmode, showlegend: false };
    for (const axis of ["xaxis", "yaxis"]) {
      const range = this.ranges[axis] && { range: this.ranges[axis], autorange: false };
      whole[axis] = { ...layout[axis], ...(width < NARROW_PIXELS && narrow?.[axis]), ...range };
    }
    const { tickvals, ticktext } = whole.xaxis;
    if (tickvals && width < NARROW_PIXELS && tickvals.length > MOST_NARROW_TICKS) {
      const isKept = (_, index) => index % Math.ceil(tickvals.length / MOST_NARROW_TICKS) === 0;
      Object.assign(whole.xaxis, { tickvals: tickvals.filter(isKept), ticktext: ticktext?.filter(isKept) });
    }
    const visible = (trace) => ({ ...trace, visible: !this.hiddenNames.has(trace.name) });
    return { data: data.map(visible), layout: whole };
  }

  // Boxes of text that run into each other, or off the plot, give way to the marks beneath them.
  boxesCollide() {
    const boxes = [...this.plot.querySelectorAll(".annotation .bg")].map((box) => box.getBoundingClientRect());
    const { left, right } = this.area();
    const collides = (box, index) => boxes.slice(0, index).some((other) => overlap(box, other));
    return boxes.some((box, index) => box.left < left || box.right > right || collides(box, index));
  }

  // Where the data are drawn, on the screen.
  area() {
    return this.plot.querySelector(".nsewdrag")?.getBoundingClientRect() ?? {};
  }

  drawLegend(data) {
    this.legend.replaceChildren();
    for (const { name, showlegend, x, mode, marker, line, fillcolor } of data) {
      if (!name || showlegend === false) continue;
      const isOnlyAKey = x?.[0] === null;
      const entry = add(this.legend, isOnlyAKey ? "span" : "button");
      const symbol = [marker?.symbol].flat()[0]?.replace("-open", "") ?? "square";
      const stroke = line?.dash && line.dash !== "solid" ? "╍╍" : "━━";
      const glyph = mode === "lines" && !fillcolor ? stroke : GLYPHS[symbol];
      add(entry, "i", { textContent: glyph, ariaHidden: true }).style.color = marker?.color ?? line.color;
      add(entry, "span", { textContent: unescaped(name) });
      if (isOnlyAKey) continue;
      entry.ariaPressed = !this.hiddenNames.has(name);
      entry.onclick = () => {
        if (!this.hiddenNames.delete(name)) this.hiddenNames.add(name);
        this.draw();
      };
    }
  }

  // A picture has no page around it, so Plotly draws its title and legend.
  save() {
    const { data, layout } = themed(this.arranged());
    const size = { width: Math.max(layout.width, 1000), height: layout.height + 40 };
    const picture = { data, layout: { ...layout, ...size, showlegend: true, margin: { t: 48 } } };
    return Plotly.downloadImage(picture, { ...size, scale: 2, filename: "pipesim" });
  }
}

// One of several figures, such as each device's.
class Choice extends Chart {
  addControls() {
    const { choice, chosen } = this.content;
    this.menu = this.addMenu("Show", choice.map(([name]) => name), chosen);
  }

  current() {
    return this.content.choice[this.menu.selectedIndex][1];
  }
}

// A sweep: any figure across any key. In place of y, each curve has the numbers of its rows.
class Curves extends Chart {
  addControls() {
    const { figures, curves } = this.content;
    this.figureMenu = this.addMenu("Show", figures.map(({ name }) => name));
    this.keyMenu = this.addMenu("across", curves.map(([key]) => key));
  }

  current() {
    const { title, values } = this.content.figures[this.figureMenu.selectedIndex];
    const { data, layout } = this.content.curves[this.keyMenu.selectedIndex][1];
    const filled = (curve) => ({
      ...curve,
      y: curve.y.map((row) => values[row]),
      hovertext: curve.y.map((row) => this.content.about[row]),
    });
    return { data: data.map(filled), layout: { ...layout, yaxis: { ...layout.yaxis, title: { text: title } } } };
  }
}
