"use strict";
const PAGE = 50;

// Prompts hold markup, so text only ever enters the page as text nodes.
function element(tag, children, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function drawRow(cells, nFilters) {
  const text = (content) => element("div", [content], { className: "text", dir: "auto" });
  const side = ([reply, outcome, note]) => {
    const tag = element("b", [outcome]);
    tag.dataset.outcome = outcome;
    return element("td", [tag, element("small", [note]), text(reply)]);
  };
  // The last two filters are the outcomes, which the replies' own tags show.
  const place = cells.slice(0, nFilters - 2).filter((value) => value !== "(none)");
  const prompt = element("td", [element("small", [place.join(" · ")]), text(cells[nFilters])]);
  return element("tr", [prompt, side(cells.slice(-6, -3)), side(cells.slice(-3))]);
}

for (const box of document.querySelectorAll(".replies")) {
  const { texts, rows } = JSON.parse(box.querySelector("script").textContent);
  const selects = [...box.querySelectorAll("select")];
  const search = box.querySelector("input");
  const [previous, next] = box.querySelectorAll("button");
  const lowered = texts.map((text) => text.toLowerCase());
  const searched = [selects.length, -6, -3];
  let matches = rows;

  const show = (start) => {
    const page = matches.slice(start, start + PAGE);
    const drawn = page.map((row) => drawRow(row.map((number) => texts[number]), selects.length));
    box.querySelector("tbody").replaceChildren(...drawn);
    box.querySelector("output").value = page.length
      ? `${start + 1}–${start + page.length} of ${matches.length}`
      : "No reply matches";
    previous.disabled = start === 0;
    next.disabled = start + PAGE >= matches.length;
    previous.onclick = () => show(start - PAGE);
    next.onclick = () => show(start + PAGE);
    if (box.getBoundingClientRect().top < 0 && box.contains(document.activeElement)) box.scrollIntoView();
  };
  const filter = () => {
    const wanted = selects.map((select) => select.value);
    const words = search.value.toLowerCase();
    matches = rows.filter(
      (row) =>
        wanted.every((value, column) => value === "" || row[column] === Number(value)) &&
        searched.some((column) => lowered[row.at(column)].includes(words)),
    );
    show(0);
  };

  selects.forEach((select, column) => {
    for (const number of new Set(rows.map((row) => row[column]))) select.add(new Option(texts[number], number));
    select.onchange = filter;
  });
  search.oninput = filter;
  filter();
}
