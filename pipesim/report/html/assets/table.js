// A table that never hides a column: it folds its later rows, and is stacked where it is too wide.

const ROWS_IN_A_FOLD = 20; // as in the style sheet
const NARROWER_STYLES = ["tight", "stacked"];
const LONG_TEXT = /.{25}|\S{16}/;

class Table {
  constructor(box) {
    this.box = box;
    this.headings = [...box.querySelectorAll("th")];
    this.rows = [...box.querySelectorAll("tbody tr")];
    for (const cell of box.querySelectorAll("td")) {
      cell.dataset.heading = this.headings[cell.cellIndex].textContent.replace(/[._]/g, "$&\u200b");
      cell.classList.toggle("long", LONG_TEXT.test(cell.textContent));
      cell.classList.toggle("absent", cell.textContent === "-");
    }
    if (box.dataset.ranks) this.makeSortable(JSON.parse(box.dataset.ranks));
    if (this.rows.length > 1.5 * ROWS_IN_A_FOLD) this.makeFoldable();
  }

  draw() {
    this.box.classList.remove(...NARROWER_STYLES);
    for (const style of NARROWER_STYLES) this.box.classList.toggle(style, this.box.scrollWidth > this.box.clientWidth);
  }

  makeFoldable() {
    const button = add(this.box, "button");
    button.onclick = () => {
      const isFolded = this.box.classList.toggle("folded");
      button.textContent = isFolded ? `Show all ${this.rows.length.toLocaleString("en")} rows` : "Show fewer";
      this.draw();
    };
    button.onclick();
  }

  // `ranks` has, for each column, each row's place in its order. A row with no value comes last.
  makeSortable(ranks) {
    this.headings.forEach((heading, column) => {
      const { textContent } = heading;
      heading.replaceChildren();
      const button = add(heading, "button");
      for (const part of textContent.split(/(?<=[._])/)) button.append(part, document.createElement("wbr"));
      button.onclick = () => {
        const sign = heading.ariaSort === "ascending" ? -1 : 1;
        for (const each of this.headings) each.ariaSort = null;
        heading.ariaSort = sign > 0 ? "ascending" : "descending";
        const place = (row) => (ranks[column][row] === null ? this.rows.length : sign * ranks[column][row]);
        const order = [...this.rows.keys()].sort((a, b) => place(a) - place(b));
        this.box.querySelector("tbody").append(...order.map((row) => this.rows[row]));
        this.draw();
      };
    });
  }
}
