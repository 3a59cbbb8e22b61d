// Sorting and filtering. An interval sorts by its lower bound, and an undefined value always comes last.
const parseNumber = (text) => parseFloat(text.replace("[", "").replaceAll("−", "-").replace("∞", "Infinity"));

function sortRows(header, body) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const compareNumbers = (a, b) => isNaN(parseNumber(a)) - isNaN(parseNumber(b)) || sign * (parseNumber(a) - parseNumber(b)) || 0;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = header.classList.contains("number") ? compareNumbers : (a, b) => sign * collator.compare(a, b);
  const getText = (row) => row.cells[header.cellIndex].textContent;
  body.append(...[...body.rows].sort((a, b) => compare(getText(a), getText(b))));
}

function filterRows(controls, body) {
  const words = controls.querySelector("input").value.toLowerCase().split(/\s+/);
  const selects = [...controls.querySelectorAll("select")].filter((select) => select.value);
  const rows = [...body.rows];
  for (const row of rows) {
    const texts = [...row.cells].map((cell) => cell.textContent);
    const line = texts.join(" ").toLowerCase();
    row.hidden = !(words.every((word) => line.includes(word)) && selects.every((select) => texts[select.dataset.column] === select.value));
  }
  controls.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

for (const table of document.querySelectorAll(".table")) {
  const body = table.querySelector("tbody");
  for (const header of table.querySelectorAll("th")) header.addEventListener("click", () => sortRows(header, body));
  const controls = table.querySelector(".filters");
  controls?.addEventListener("input", () => filterRows(controls, body));
}
