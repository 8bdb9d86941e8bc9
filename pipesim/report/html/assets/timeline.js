// The timeline. Plotly is handed only what is in view: bars while they can be told apart, and
// beyond that an image. Neither needs WebGL.

const NONE = -1;
const MOST_BARS = 2500;
const MOST_TRANSFERS = 1500;
const BAR = 0.72;
const ROW_PIXELS = 7;
const DIMMED = 0.18;

const TYPES = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f4: Float32Array, f8: Float64Array };

const short = (value, digits = 4) => Number(value.toPrecision(digits));
const channels = (colour) => colour.match(/\w\w/g).map((hex) => parseInt(hex, 16));

function decoded(columns) {
  const entries = Object.entries(columns).map(([name, { type, base64 }]) => {
    const text = atob(base64);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return [name, new TYPES[type](bytes.buffer)];
  });
  return Object.fromEntries(entries);
}

// The first index from `low` on at which the sorted `values` pass `limit`.
function firstAbove(values, limit, low, high) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] > limit) high = middle;
    else low = middle + 1;
  }
  return low;
}

class Timeline {
  constructor(figure, step) {
    this.step = { ...step, spans: decoded(step.spans), transfers: decoded(step.transfers) };
    this.range = [0, step.until];
    const controls = add(figure, "div", { className: "controls" });
    const input = (text, properties) => {
      const label = add(controls, "label");
      const field = add(label, "input", { ...properties, oninput: () => this.redraw() });
      label.insertAdjacentText(field.type === "number" ? "afterbegin" : "beforeend", ` ${text} `);
      return field;
    };
    const batches = { min: 0, max: step.microBatches - 1, placeholder: "all" };
    this.batchField = input("Follow micro-batch", { type: "number", ...batches });
    this.transfersBox = input("Transfers", { type: "checkbox", checked: true });
    this.criticalBox = input("Critical path", { type: "checkbox" });
    this.status = add(controls, "output");
    this.plot = add(figure, "div", { className: "timeline" });
    this.tip = add(figure, "div", { className: "tip", hidden: true });
  }

  get followed() {
    return this.batchField.value === "" ? null : Number(this.batchField.value);
  }

  async show() {
    await this.redraw();
    this.plot.on("plotly_relayout", (change) => {
      const whole = change["xaxis.autorange"] || change["xaxis.range"];
      if (!whole && !("xaxis.range[0]" in change || "xaxis.range[1]" in change)) return;
      this.range = [...this.plot.layout.xaxis.range];
      this.redraw();
    });
    this.plot.on("plotly_hover", ({ points: [point], event }) => {
      const span = this.spanAt(point);
      this.tip.hidden = span === NONE;
      if (span === NONE) return;
      this.tip.textContent = this.describe(span);
      const left = Math.min(event.clientX + 12, innerWidth - this.tip.offsetWidth - 24);
      Object.assign(this.tip.style, { left: `${left}px`, top: `${event.clientY + 16}px` });
    });
    this.plot.on("plotly_unhover", () => (this.tip.hidden = true));
    this.plot.on("plotly_click", ({ points: [point] }) => {
      const batch = this.step.spans.batch[this.spanAt(point)] ?? NONE;
      this.batchField.value = batch === NONE || batch === this.followed ? "" : batch;
      this.redraw();
    });
  }

  redraw() {
    this.tip.hidden = true;
    const { devices, unit, until, yaxis } = this.step;
    const rows = this.rowsInView();
    const shown = rows.reduce((sum, [first, last]) => sum + last - first, 0);
    const isCrowded = shown > MOST_BARS;
    const transfers = this.transfersBox.checked ? this.transfersInView() : [];
    const hidesTransfers = transfers.length > MOST_TRANSFERS;
    this.status.value = `${shown.toLocaleString("en")} actions in view`;
    if (isCrowded) this.status.value += ", in blended colours";
    if (hidesTransfers) this.status.value += "; zoom in to see transfers";
    const data = [
      ...(isCrowded ? [this.image(rows)] : []),
      ...this.bars(rows, isCrowded),
      ...(transfers.length && !hidesTransfers ? [this.transferLines(transfers)] : []),
      ...(this.criticalBox.checked ? [this.criticalLine()] : []),
    ];
    const title = { text: `time (${unit})` };
    const layout = {
      height: 130 + Math.min(44 * devices, Math.max(400, Math.min(10 * devices, 800))),
      barmode: "overlay",
      hovermode: "closest",
      showlegend: true,
      legend: { itemclick: false, itemdoubleclick: false },
      uniformtext: { mode: "hide", minsize: 9 },
      xaxis: { title, range: [...this.range], minallowed: 0, maxallowed: until },
      yaxis: { ...yaxis, range: [devices - 0.5, -0.5], fixedrange: true, scaleanchor: false },
    };
    return draw(this.plot, { data, layout });
  }

  // For each device, its first span in view and the one after its last.
  rowsInView() {
    const { rowStarts, spans } = this.step;
    return rowStarts.slice(1).map((last, device) => [
      firstAbove(spans.end, this.range[0], rowStarts[device], last),
      firstAbove(spans.start, this.range[1], rowStarts[device], last),
    ]);
  }

  transfersInView() {
    const { start, end, batch } = this.step.transfers;
    const [followed, chosen] = [this.followed, []];
    for (let each = 0; each < start.length && start[each] <= this.range[1]; each++) {
      const isWanted = followed === null || batch[each] === followed;
      if (isWanted && end[each] >= this.range[0]) chosen.push(each);
    }
    return chosen;
  }

  // The span under a point of a bar or of the image, or NONE.
  spanAt({ data, customdata, x, y }) {
    if (data.type !== "image") return customdata ?? NONE;
    const { rowStarts, spans } = this.step;
    const [first, last] = rowStarts.slice(Math.round(y));
    const span = firstAbove(spans.end, x - data.dx / 2, first, last);
    return span < last && spans.start[span] < x + data.dx / 2 ? span : NONE;
  }

  describe(span) {
    const { looks, names, spans, unit } = this.step;
    const { label, letter } = looks[spans.activity[span]];
    const [stage, batch, start] = [spans.stage[span], spans.batch[span], spans.start[span]];
    const what =
      batch === NONE
        ? `${names[span]}: ${label}`
        : `${stage}${letter}${batch}: ${label}, stage ${stage}, micro-batch ${batch}`;
    const when = `${short(spans.end[span] - start)} ${unit} from ${short(start, 7)} ${unit}`;
    return `${what}\ndevice ${spans.device[span]}, ${when}`;
  }

  // One trace for each activity. In a crowd, only the followed micro-batch gets bars.
  bars(rows, isCrowded) {
    const { activities, looks, spans } = this.step;
    const followed = this.followed;
    const chosen = looks.map(() => []);
    for (const [first, last] of rows) {
      for (let span = first; span < last; span++) {
        if (!isCrowded || spans.batch[span] === followed) chosen[spans.activity[span]].push(span);
      }
    }
    const pixels = this.plot.clientWidth / (this.range[1] - this.range[0]);
    const duration = (span) => spans.end[span] - spans.start[span];
    const hasRoom = (span) => spans.batch[span] !== NONE && duration(span) * pixels > 8;
    const isDimmed = (span) => followed !== null && spans.batch[span] !== followed;
    return activities.flatMap((activity) => {
      const { label, colour } = looks[activity];
      const own = chosen[activity];
      const bars = {
        type: "bar",
        orientation: "h",
        width: BAR,
        showlegend: false,
        base: own.map((span) => spans.start[span]),
        x: own.map(duration),
        y: own.map((span) => spans.device[span]),
        customdata: own,
        text: own.map((span) => (hasRoom(span) ? String(spans.batch[span]) : "")),
        textposition: "inside",
        insidetextanchor: "middle",
        textangle: 0,
        textfont: { size: 11, color: "#1f2328" },
        hoverinfo: "none",
        marker: {
          color: colour,
          opacity: own.map((span) => (isDimmed(span) ? DIMMED : spans.opacity[span])),
          line: isCrowded
            ? { color: colour, width: 1.5 }
            : { color: "white", width: own.map((span) => (duration(span) * pixels > 4 ? 1 : 0)) },
        },
      };
      const marker = { color: colour, symbol: "square", size: 12 };
      return [bars, { name: label, mode: "markers", x: [null], y: [null], marker }];
    });
  }

  // Each pixel is the mean colour of what it covers, so that no false pattern appears.
  image(rows) {
    const { looks, spans } = this.step;
    const width = Math.max(this.plot.clientWidth, 1);
    const dx = (this.range[1] - this.range[0]) / width;
    const colours = looks.map(({ colour }) => channels(colour));
    const height = ROW_PIXELS * rows.length;
    const pixels = new ImageData(width, height);
    rows.forEach(([first, last], device) => {
      const line = new Float32Array(4 * width).fill(255);
      for (let span = first; span < last; span++) {
        const from = Math.max((spans.start[span] - this.range[0]) / dx, 0);
        const to = Math.min((spans.end[span] - this.range[0]) / dx, width);
        const colour = colours[spans.activity[span]];
        for (let column = Math.floor(from); column < to; column++) {
          const share = (Math.min(to, column + 1) - Math.max(from, column)) * spans.opacity[span];
          for (let rgb = 0; rgb < 3; rgb++) line[4 * column + rgb] -= share * (255 - colour[rgb]);
        }
      }
      for (let y = 1; y < ROW_PIXELS - 1; y++) {
        pixels.data.set(line, line.length * (ROW_PIXELS * device + y));
      }
    });
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d", { willReadFrequently: true }).putImageData(pixels, 0, 0);
    return {
      type: "image",
      source: canvas.toDataURL(),
      x0: this.range[0] + dx / 2,
      dx,
      y0: (1 / ROW_PIXELS - 1) / 2,
      dy: 1 / ROW_PIXELS,
      hoverinfo: "none",
      opacity: this.followed === null ? 1 : DIMMED,
    };
  }

  transferLines(chosen) {
    const { start, end, source, target, batch, isGradient } = this.step.transfers;
    const toEdge = (each) => (Math.sign(target[each] - source[each]) * BAR) / 2;
    const describe = (each) =>
      `${isGradient[each] ? "gradient" : "activation"} of micro-batch ${batch[each]}<br>device ` +
      `${source[each]} to ${target[each]}, ${short(end[each] - start[each])} ${this.step.unit}`;
    return {
      name: "transfer",
      mode: "lines",
      line: { color: "#59636e", width: 1 },
      x: chosen.flatMap((each) => [start[each], end[each], null]),
      y: chosen.flatMap((each) => [source[each] + toEdge(each), target[each] - toEdge(each), null]),
      text: chosen.flatMap((each) => [describe(each), describe(each), null]),
      hoverinfo: "text",
    };
  }

  criticalLine() {
    const { critical, spans } = this.step;
    return {
      name: "critical path",
      mode: "lines",
      line: { color: "#1f2328", width: 2.5 },
      x: critical.flatMap((span) => [spans.start[span], spans.end[span]]),
      y: critical.flatMap((span) => Array(2).fill(spans.device[span] + BAR / 2)),
      hoverinfo: "skip",
    };
  }
}
