// The timeline. Plotly is handed only what is in view: bars while they can be told apart, and
// beyond that an image. Neither needs WebGL.

const NONE = -1;
const MOST_BARS = 2500;
const MOST_TRANSFERS = 1500;
const BAR = 0.72;
const ROW_PIXELS = 7;
const DARK_INK = "#1f2328";
const DIMMED = 0.18;
const NEAR_PIXELS = 5;
const DOUBLE_CLICK_MS = 250;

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

class Timeline extends Chart {
  constructor(figure, step) {
    super(figure, step);
    this.step = { ...step, spans: decoded(step.spans), transfers: decoded(step.transfers) };
    this.plot.classList.add("timeline");
    this.tip = add(figure, "div", { className: "tip", hidden: true });
    this.plot.onmousemove = (event) => this.showTip(event);
    this.plot.onmouseleave = () => (this.tip.hidden = true);
    addEventListener("scroll", this.plot.onmouseleave, { passive: true });
    addEventListener("keydown", ({ key }) => key === "Escape" && this.follow(null));
  }

  addControls() {
    const input = (text, properties) => {
      const label = add(this.controls, "label");
      const field = add(label, "input", { ...properties, oninput: () => this.draw() });
      label.insertAdjacentText(field.type === "number" ? "afterbegin" : "beforeend", ` ${text} `);
      return field;
    };
    const batches = { min: 0, max: this.content.microBatches - 1, placeholder: "all" };
    this.batchField = input("Follow micro-batch", { type: "number", ...batches });
    this.clearButton = add(this.controls, "button", { textContent: "Clear", onclick: () => this.follow(null) });
    this.transfersBox = input("Transfers", { type: "checkbox", checked: true });
    this.criticalBox = input("Critical path", { type: "checkbox" });
    this.status = add(this.controls, "output");
  }

  get range() {
    return this.ranges.xaxis ?? [0, this.step.until];
  }

  get followed() {
    return this.batchField.value === "" ? null : Number(this.batchField.value);
  }

  follow(batch) {
    if (batch === this.followed) return;
    this.batchField.value = batch ?? "";
    this.draw();
  }

  // A click waits to see whether a second one follows. One that was too slow for that is undone.
  onPress(press) {
    if (press.button) return;
    if (press.detail > 1) {
      clearTimeout(this.pendingClick);
      this.batchField.value = this.followedBefore ?? "";
      return super.onPress(press);
    }
    this.followedBefore = this.followed;
    const batch = this.step.spans.batch[this.spanAt(this.pointOf(press))] ?? NONE;
    const chosen = batch === NONE || batch === this.followed ? null : batch;
    const onRelease = ({ clientX, clientY }) => {
      if (Math.hypot(clientX - press.clientX, clientY - press.clientY) > NEAR_PIXELS) return;
      this.pendingClick = setTimeout(() => this.follow(chosen), DOUBLE_CLICK_MS);
    };
    addEventListener("mouseup", onRelease, { capture: true, once: true });
  }

  // The pointer's time and height in rows, and the time that one pixel covers.
  pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.area();
    const perPixel = (this.range[1] - this.range[0]) / width;
    const row = ((clientY - top) / height) * this.step.devices - 0.5;
    return { time: this.range[0] + (clientX - left) * perPixel, row, perPixel };
  }

  showTip(event) {
    const text = event.buttons ? "" : this.describe(this.pointOf(event));
    Object.assign(this.tip, { textContent: text, hidden: !text });
    const left = Math.max(0, Math.min(event.clientX + 12, innerWidth - this.tip.offsetWidth - 24));
    Object.assign(this.tip.style, { left: `${left}px`, top: `${event.clientY + 16}px` });
  }

  current() {
    const { devices, unit, until, yaxis, overflows } = this.step;
    const rows = this.rowsInView();
    const shown = rows.reduce((sum, [first, last]) => sum + last - first, 0);
    const isCrowded = shown > MOST_BARS;
    const transfers = this.transfersBox.checked ? this.transfersInView() : [];
    const hidesTransfers = transfers.length > Math.min(MOST_TRANSFERS, this.plot.clientWidth);
    this.drawnTransfers = hidesTransfers ? [] : transfers;
    this.clearButton.disabled = this.followed === null;
    this.status.value = `${shown.toLocaleString("en")} actions in view`;
    if (isCrowded) this.status.value += ", in blended colours";
    if (hidesTransfers) this.status.value += "; zoom in to see transfers";
    const data = [
      ...(isCrowded ? [this.image(rows)] : []),
      ...this.bars(rows, isCrowded),
      ...(this.drawnTransfers.length ? [this.transferLines(transfers)] : []),
      ...(this.criticalBox.checked ? [this.criticalLine()] : []),
      ...overflows,
    ];
    const layout = {
      height: 56 + Math.min(44 * devices, Math.max(400, Math.min(10 * devices, 800))),
      barmode: "overlay",
      hovermode: false,
      uniformtext: { mode: "hide", minsize: 9 },
      xaxis: { title: { text: `time (${unit})` }, range: this.range, minallowed: 0, maxallowed: until },
      yaxis: { ...yaxis, range: [devices - 0.5, -0.5], fixedrange: true, scaleanchor: false },
    };
    return { data, layout };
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

  // The span under the pointer, or NONE.
  spanAt({ time, row, perPixel }) {
    const { devices, rowStarts, spans } = this.step;
    const device = Math.round(row);
    if (!(device >= 0 && device < devices && time >= this.range[0] && time <= this.range[1])) return NONE;
    const span = firstAbove(spans.end, time, rowStarts[device], rowStarts[device + 1]);
    const isHit = (each) =>
      spans.device[each] === device && spans.start[each] - perPixel < time && time < spans.end[each] + perPixel;
    return [span, span - 1].find(isHit) ?? NONE;
  }

  // A pass takes precedence over the transfers that cross its bar.
  describe(point) {
    const span = this.spanAt(point);
    const isOnABar = span !== NONE && Math.abs(point.row - Math.round(point.row)) <= BAR / 2;
    const transfer = isOnABar ? undefined : this.drawnTransfers.find((each) => this.passesBy(each, point));
    if (transfer !== undefined) return this.describeTransfer(transfer);
    return span === NONE ? "" : this.describeSpan(span);
  }

  // The heights at which a transfer's line starts and ends.
  heightsOf(transfer) {
    const [source, target] = [this.step.transfers.source[transfer], this.step.transfers.target[transfer]];
    const toEdge = (Math.sign(target - source) * BAR) / 2;
    return [source + toEdge, target - toEdge];
  }

  passesBy(transfer, { time, row, perPixel }) {
    const [{ start, end }, [from, to]] = [this.step.transfers, this.heightsOf(transfer)];
    const [share, duration] = [(row - from) / (to - from), end[transfer] - start[transfer]];
    const reach = NEAR_PIXELS * perPixel + duration / 4;
    return share >= 0 && share <= 1 && Math.abs(start[transfer] + share * duration - time) < reach;
  }

  describeTransfer(each) {
    const { start, end, source, target, batch, isGradient } = this.step.transfers;
    const what = `${isGradient[each] ? "gradient" : "activation"} of micro-batch ${batch[each]}`;
    return `${what}\ndevice ${source[each]} to ${target[each]}, ${short(end[each] - start[each])} ${this.step.unit}`;
  }

  describeSpan(span) {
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
    const opacity = (span) => (followed === null || spans.batch[span] === followed ? spans.opacity[span] : DIMMED);
    const ink = getComputedStyle(this.plot).color;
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
        text: own.map((span) => (hasRoom(span) ? String(spans.batch[span]) : "")),
        textposition: "inside",
        insidetextanchor: "middle",
        textangle: 0,
        textfont: { size: 11, color: own.map((span) => (opacity(span) > 0.6 ? DARK_INK : ink)) },
        marker: {
          color: colour,
          opacity: own.map(opacity),
          line: isCrowded
            ? { color: colour, width: 1.5 }
            : { color: "var(--paper)", width: own.map((span) => (duration(span) * pixels > 4 ? 1 : 0)) },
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
      const line = new Float32Array(4 * width);
      for (let span = first; span < last; span++) {
        const from = Math.max((spans.start[span] - this.range[0]) / dx, 0);
        const to = Math.min((spans.end[span] - this.range[0]) / dx, width);
        const colour = colours[spans.activity[span]];
        for (let column = Math.floor(from); column < to; column++) {
          const share = (Math.min(to, column + 1) - Math.max(from, column)) * spans.opacity[span];
          for (let rgb = 0; rgb < 3; rgb++) line[4 * column + rgb] += share * colour[rgb];
          line[4 * column + 3] += share;
        }
      }
      // Idle time is transparent, so that it takes the theme's colour.
      const blend = line.map((sum, at) => (at % 4 === 3 ? 255 * sum : sum / line[at | 3]));
      for (let y = 1; y < ROW_PIXELS - 1; y++) {
        pixels.data.set(blend, line.length * (ROW_PIXELS * device + y));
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
      opacity: this.followed === null ? 1 : DIMMED,
    };
  }

  transferLines(chosen) {
    const { start, end } = this.step.transfers;
    return {
      name: "transfer",
      mode: "lines",
      line: { color: "var(--slate)", width: 1 },
      x: chosen.flatMap((each) => [start[each], end[each], null]),
      y: chosen.flatMap((each) => [...this.heightsOf(each), null]),
    };
  }

  criticalLine() {
    const { critical, spans } = this.step;
    return {
      name: "critical path",
      mode: "lines",
      line: { color: "var(--ink)", width: 2.5 },
      x: critical.flatMap((span) => [spans.start[span], spans.end[span]]),
      y: critical.flatMap((span) => Array(2).fill(spans.device[span] + BAR / 2)),
    };
  }
}
