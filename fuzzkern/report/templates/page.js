"use strict";
const filter = document.getElementById("filter");
const packs = document.querySelectorAll(".pack");
const groups = [...document.querySelectorAll(".group")].map((section) => ({
  step: Number(section.dataset.step),
  limit: Number(section.dataset.step),
  count: section.querySelector(".count"),
  fold: section.querySelector(".fold"),
  more: section.querySelector(".more"),
  rows: [...section.querySelectorAll(".finding")].map((row) => [
    row,
    row.firstElementChild.textContent.toLowerCase(),
  ]),
}));

function list(group) {
  const words = (filter?.value ?? "").toLowerCase().split(/\s+/);
  let matches = 0;
  for (const [row, text] of group.rows) {
    const hidden = !words.every((word) => text.includes(word)) || ++matches > group.limit;
    if (row.hidden !== hidden) row.hidden = hidden;
  }
  const [some, all] = [matches, group.rows.length].map((number) => number.toLocaleString("en"));
  group.count.textContent = !group.rows.length ? "none" : some === all ? all : `${some} of ${all}`;
  if (group.fold && matches && words.some(Boolean)) group.fold.open = true;
  group.more.hidden = matches <= group.limit;
  group.more.textContent = `Show more (${(matches - group.limit).toLocaleString("en")} left)`;
}

async function unpack(row) {
  const packed = packs[row.dataset.pack].textContent;
  delete row.dataset.pack;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const details = await new Response(stream).json();
  // The template that escaped the rest of this page has escaped these too.
  row.insertAdjacentHTML("beforeend", details[row.id.slice("f-".length)]);
}

function addCopyButton(block) {
  const text = block.textContent;
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  block.prepend(button);
}

async function opened({ target }) {
  if (!target.open || !target.matches(".finding")) return;
  if (target.dataset.pack) await unpack(target);
  if (navigator.clipboard) target.querySelectorAll(".copy:not(:has(button))").forEach(addCopyButton);
}

function follow() {
  const row = document.getElementById(location.hash.slice(1));
  const fold = row?.closest(".group")?.querySelector(".fold");
  if (fold) fold.open = true;
  if (!row?.matches(".finding")) return;
  Object.assign(row, { hidden: false, open: true }).scrollIntoView();
}

for (const group of groups) {
  group.more.addEventListener("click", () => {
    group.limit += 4 * group.step;
    list(group);
  });
  list(group);
}
if (filter) {
  filter.hidden = false;
  filter.addEventListener("input", () => groups.forEach(list));
}
document.addEventListener("toggle", opened, true);
document.querySelectorAll(".finding[open]").forEach((target) => opened({ target }));
addEventListener("hashchange", follow);
follow();
