// A stack's page: the cuts through its volume and its contact sheet, beside the editor.

import { edit, goTo } from "editor";
import { byId, data, pointOf, serial } from "page";
import { draw, excluded, flagged, layer, order, ruling, summary, written } from "sections";

const AT_ONCE = 64; // pictures that are decoded together
const cuts = [byId("cut-x"), byId("cut-y")];
const cards = [...byId("cards").children];
const visible = new Set();

// Each plane's sections with their weights. The places keep their planes in any order.
function planes(before) {
  const own = written.map((k, place) => [data.rows[k].plane, before ? k : order()[place]]);
  const filling = data.fill && !before;
  const gapsOnly = data.fill === "gaps";
  const blank = (k) => data.rows[k].status === "blank" && !ruling(k).transform;
  const empty = (k) => excluded(k) || (filling && !gapsOnly && blank(k));
  const shown = own.filter(([, k]) => before || !empty(k));
  if (!filling || !shown.length) return shown.map(([plane, k]) => [plane, [[k, 1]]]);
  return Array.from({ length: cuts[0].height }, (_, plane) => {
    const [low, a] = shown.findLast(([at]) => at <= plane) ?? shown[0];
    const [high, b] = shown.find(([at]) => at >= plane) ?? shown.at(-1);
    const share = high > low ? (plane - low) / (high - low) : 0;
    return [
      plane,
      [
        [a, 1],
        [b, data.fill === "linear" ? share : Number(share > 0.5)],
      ],
    ];
  }).filter(([plane]) => !(gapsOnly && own.some(([at, k]) => at === plane && excluded(k))));
}

const paintCuts = serial(async () => {
  if (!visible.has(byId("cuts"))) return;
  const before = byId("scanned").checked;
  const [y, x] = ["at-y", "at-x"].map((id) => Number(byId(id).value));
  const pens = cuts.map(({ width, height }) => new OffscreenCanvas(width, height).getContext("2d"));
  const rows = planes(before).flatMap(([plane, each]) => each.map((part) => [plane, ...part]));
  for (let start = 0; start < rows.length; start += AT_ONCE) {
    const some = rows.slice(start, start + AT_ONCE);
    const layers = await Promise.all(some.map(([, k]) => layer(k, before)));
    some.forEach(([plane, , weight], at) => {
      const across = [
        new DOMMatrix([1, 0, 0, 1, 0, plane - y]),
        new DOMMatrix([0, 1, 1, 0, 0, plane - x]),
      ];
      pens.forEach((pen, axis) => {
        pen.globalAlpha = weight;
        draw(pen, layers[at], [0, plane, pen.canvas.width, 1], across[axis]);
      });
    });
  }
  cuts.forEach((cut, axis) => {
    cut.getContext("2d").reset();
    cut.getContext("2d").drawImage(pens[axis].canvas, 0, 0);
  });
});

const paintCards = serial(async () => {
  for (const card of cards.filter((each) => visible.has(each))) {
    const pen = card.querySelector("canvas").getContext("2d");
    const { width, height } = pen.canvas;
    const scale = new DOMMatrix().scale(width / data.size[0]);
    draw(pen, await layer(Number(card.dataset.section)), [0, 0, width, height], scale);
  }
});

function labelCards() {
  order().forEach((index, place) => {
    const [card, words] = [cards[index], summary(index)];
    card.style.order = place;
    card.classList.toggle("flagged", flagged(index));
    card.classList.toggle("left-out", Boolean(excluded(index)));
    if (card.lastElementChild.textContent !== words) card.lastElementChild.textContent = words;
  });
}

// Only what is on the screen is drawn, so that a long stack opens at once.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    visible[isIntersecting ? "add" : "delete"](target);
    if (target === byId("cuts")) paintCuts();
  }
  paintCards();
});
for (const each of [byId("cuts"), ...cards]) watcher.observe(each);
for (const id of ["at-x", "at-y", "scanned"]) byId(id).addEventListener("input", paintCuts);
for (const cut of cuts) {
  cut.addEventListener("click", (event) => {
    const plane = Math.floor(pointOf(event).y);
    const place = written.findLastIndex((k) => data.rows[k].plane <= plane);
    goTo(order()[Math.max(place, 0)]);
    byId("sections").scrollIntoView();
  });
}
edit(labelCards, paintCards, paintCuts);
