"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

const byName = new Intl.Collator(undefined, { numeric: true }).compare;
for (const heading of all("table.sortable thead th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of all("thead th", table)) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...table.tBodies[0].rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      return { row, value: cell.dataset.value, text: cell.textContent };
    });
    rows.sort((a, b) => {
      if (a.value === undefined) return sign * byName(a.text, b.text);
      // A missing number goes last in either direction.
      if (a.value === "" || b.value === "") return (a.value === "") - (b.value === "");
      return sign * (a.value - b.value);
    });
    table.tBodies[0].replaceChildren(...rows.map(({ row }) => row));
  });
}

for (const box of all("input[data-filters]")) {
  box.addEventListener("input", () => {
    const wanted = box.value.trim().toLowerCase();
    for (const row of document.getElementById(box.dataset.filters).tBodies[0].rows) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
    }
  });
}

for (const chart of all(".chart[data-unit]")) {
  const [plot, cursor, caption] = [".plot", ".cursor", ".at"].map((s) => chart.querySelector(s));
  const values = all("[data-readings]", chart);
  const resting = [caption, ...values].map((element) => [element, element.textContent]);
  const series = values.map((value) => JSON.parse(value.dataset.readings));
  const nearest = (readings, x) =>
    readings.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
  const show = (event) => {
    const box = plot.getBoundingClientRect();
    const [x, label] = nearest(series.flat(), (100 * (event.clientX - box.left)) / box.width);
    cursor.setAttribute("x1", `${x}%`);
    cursor.setAttribute("x2", `${x}%`);
    chart.classList.add("pointed");
    caption.textContent = `${chart.dataset.unit} ${label}`;
    series.forEach((readings, index) => {
      const [at, , shown] = nearest(readings, x);
      // Very long series are downsampled, so their points are close but not in line.
      values[index].textContent = Math.abs(at - x) < 0.25 ? shown : "\u2013";
    });
  };
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
  plot.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "touch") return;
    chart.classList.remove("pointed");
    for (const [element, text] of resting) element.textContent = text;
  });
}

// In a notebook's frame, following "#section" would load the notebook's own address.
for (const link of all("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  });
}
