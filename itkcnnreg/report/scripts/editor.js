// The controls that step through sections and correct one.

import { corrections, start } from "history";
import { landmarks, paint } from "overlay";
import { byId, clamp, data, describe, onClicks, onKeys, onLinks, pointOf } from "page";
import {
  asItLies,
  excluded,
  flagged,
  move,
  order,
  rule,
  rules,
  ruling,
  summary,
  written,
} from "sections";

const [slider, canvas] = [byId("slider"), byId("section")];
const MIDDLE = new DOMPoint(canvas.width / 2, canvas.height / 2);
const about = (motion) =>
  new DOMMatrix().translate(MIDDLE.x, MIDDLE.y).multiply(motion).translate(-MIDDLE.x, -MIDDLE.y);
const shift = (x, y) => new DOMMatrix().translate(x, y);
const turn = (degrees) => about(new DOMMatrix().rotate(degrees));
const placing = () => byId("mode").value === "landmarks";
let current = Math.floor(data.rows.length / 2);
let grip = null;

function show() {
  const [row, own] = [data.rows[current], ruling(current)];
  slider.value = order().indexOf(current);
  byId("position").value = slider.value;
  describe(
    current,
    ` · ${summary(current) || `turned ${row.angle.toFixed(1)}°`}`,
    flagged(current),
  );
  for (const name of ["locked", "follow", "accept"]) byId(name).checked = Boolean(own[name]);
  byId("exclude").checked = Boolean(excluded(current));
  byId("locked").disabled = byId("follow").disabled = !own.transform;
  byId("fit").disabled = landmarks.length < 2;
  const options = row.rivals.map((_, k) => new Option(`Runner-up ${k + 1}`, k));
  byId("rivals").replaceChildren(new Option("Other poses", ""), ...options);
  byId("rivals").disabled = !options.length;
  byId("field").textContent = row.field ?? "";
  for (const each of document.querySelectorAll("[data-series]")) {
    each.src = data[each.dataset.series][current];
  }
  paint();
}

export function goTo(index) {
  current = index;
  landmarks.length = 0;
  show();
}

function step(way, wanted = () => true) {
  const place = order().indexOf(current);
  const ahead = way > 0 ? order().slice(place + 1) : order().slice(0, place).reverse();
  goTo(ahead.find(wanted) ?? current);
}

// The rigid motion that takes each landmark on the section nearest to its partner.
function fit() {
  const pairs = landmarks.flatMap((point, k) => (k % 2 ? [[landmarks[k - 1], point]] : []));
  const mean = (side, axis) =>
    pairs.reduce((sum, each) => sum + each[side][axis], 0) / pairs.length;
  const [from, to] = [0, 1].map((side) => ({ x: mean(side, "x"), y: mean(side, "y") }));
  let [cosine, sine] = [0, 0];
  for (const [a, b] of pairs) {
    cosine += (a.x - from.x) * (b.x - to.x) + (a.y - from.y) * (b.y - to.y);
    sine += (a.x - from.x) * (b.y - to.y) - (a.y - from.y) * (b.x - to.x);
  }
  landmarks.length = 0;
  byId("mode").value = "colour";
  move(current, shift(to.x, to.y).rotateFromVector(cosine, sine).translate(-from.x, -from.y));
}

// A click on either side adds the next landmark there, or moves the last one.
function mark(side, event) {
  if (landmarks.length % 2 !== side) landmarks.pop();
  if (landmarks.length % 2 === side) landmarks.push(pointOf(event));
  show();
}

function drag(event) {
  if (!grip) return;
  const [from, to] = [grip.point, pointOf(event)];
  if (from.x === to.x && from.y === to.y) return;
  const angle = ({ x, y }) => (Math.atan2(y - MIDDLE.y, x - MIDDLE.x) * 180) / Math.PI;
  const turning = event.shiftKey || byId("turning").checked;
  const motion = turning ? turn(angle(to) - angle(from)) : shift(to.x - from.x, to.y - from.y);
  move(current, motion, grip.moved);
  grip = { point: to, moved: true };
}

// A section at a new place is fitted to its new neighbours, as if it had been dragged.
function reorder(wanted) {
  const next = order().filter((k) => k !== current);
  next.splice(clamp(Math.round(wanted) || 0, 0, next.length), 0, current);
  if (String(next) === String(order())) return show();
  rule(current, { transform: asItLies(current) }, false, (copy) => {
    copy.order = String(next) === String(written) ? null : next;
  });
}

function toggle(name) {
  if (name === "exclude" && excluded(current) && !ruling(current).exclude) {
    rule(current, { transform: asItLies(current) });
  } else if (!byId(name).disabled && byId(name).checkVisibility()) {
    rule(current, { [name]: !ruling(current)[name] });
  }
}

function reset() {
  const none = Object.fromEntries(Object.keys(ruling(current)).map((name) => [name, false]));
  rule(current, none, false, (copy) => {
    const next = order().filter((k) => k !== current);
    next.splice(written.indexOf(current), 0, current);
    if (corrections.order) copy.order = String(next) === String(written) ? null : next;
  });
}

const by = (motion) => () => move(current, motion);
const flip = by(about(new DOMMatrix().scale(-1, 1)));
const steps = { previous: () => step(-1), next: () => step(1) };
const flags = { "previous-flag": () => step(-1, flagged), "next-flag": () => step(1, flagged) };
const turns = { left: by(turn(-1)), right: by(turn(1)), quarter: by(turn(90)) };
onClicks({ ...steps, ...flags, ...turns, flip, fit, reset });
onKeys({
  ArrowLeft: steps.previous,
  ArrowRight: steps.next,
  "Shift+ArrowLeft": flags["previous-flag"],
  "Shift+ArrowRight": flags["next-flag"],
  w: by(shift(0, -1)),
  a: by(shift(-1, 0)),
  s: by(shift(0, 1)),
  d: by(shift(1, 0)),
  q: turns.left,
  e: turns.right,
  r: turns.quarter,
  f: flip,
  x: () => toggle("exclude"),
  k: () => toggle("accept"),
});
onLinks(goTo);
for (const name of ["locked", "follow", "exclude", "accept"]) {
  byId(name).addEventListener("change", () => toggle(name));
}
for (const id of ["mode", "against"]) byId(id).addEventListener("change", () => goTo(current));
slider.addEventListener("input", () => goTo(order()[slider.value]));
byId("position").addEventListener("change", ({ target }) => reorder(target.valueAsNumber));
byId("rivals").addEventListener("change", ({ target }) => {
  rule(current, { transform: data.rows[current].rivals[target.value], exclude: false });
});
byId("neighbour").addEventListener("pointerdown", (event) => mark(1, event));
canvas.addEventListener("pointerdown", (event) => {
  if (placing()) return mark(0, event);
  document.activeElement.blur();
  canvas.setPointerCapture(event.pointerId);
  grip = { point: pointOf(event), moved: false };
});
canvas.addEventListener("pointermove", drag);
canvas.addEventListener("lostpointercapture", () => {
  grip = null;
});

// `others` are the page's further views, which follow each correction.
export function edit(...others) {
  start({ ...rules, show: () => [show, ...others].map((each) => each()) });
}
