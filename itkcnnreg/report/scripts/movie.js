// A movie's page: playing it with its labels, and the controls that correct them.

import { start } from "history";
import {
  byId,
  clamp,
  data,
  decoded,
  describe,
  onClicks,
  onKeys,
  onLinks,
  pointOf,
  serial,
} from "page";
import { onTraces, paintTraces, scrollToTrace } from "traces";
import { lines, nameOf, pending, placeOf, put, rename, rules, swap, writtenAs } from "tracks";

const [slider, canvas, chooser] = ["slider", "own", "label"].map(byId);
const ZOOM = canvas.width / data.width; // of the pictures
const GRIP = 14; // pixels of the canvas within which a click takes a label
const labels = [...lines.keys()];
const shown = () => data.pictures[slider.value];
const chosen = () => Number(chooser.value);
let [playing, grip] = [null, null];

// Where a voxel lies on the canvas, in one of the projections.
const onCanvas = (voxel, { axes, corner }) =>
  axes.map((axis, k) => (corner[k] + (voxel[axis] + 0.5) * data.scale[axis]) * ZOOM);

// The masks' picture holds each label's row number. One that has been moved has no mask yet.
function coloured(image, frame) {
  const pen = new OffscreenCanvas(image.width, image.height).getContext("2d");
  pen.drawImage(image, 0, 0);
  const pixels = pen.getImageData(0, 0, image.width, image.height);
  const still = labels.filter((label) => pending(frame, label) === undefined);
  const colours = new Map(still.map((label) => [writtenAs(frame, label), lines.get(label).rgb]));
  for (let at = 0, all = pixels.data; at < all.length; at += 4) {
    const colour = all[at + 3] && colours.get(labels[all[at] + 256 * all[at + 1]]);
    all.set(colour ? [...colour, 90] : [0, 0, 0, 0], at);
  }
  pen.putImageData(pixels, 0, 0);
  return pen.canvas;
}

function mark(pen, picture, label) {
  const voxel = placeOf(picture, label);
  if (!voxel) return;
  const moved = pending(picture.frame, label);
  Object.assign(pen, { fillStyle: "#fff", font: "18px system-ui, sans-serif", lineWidth: 2 });
  data.views.forEach((view, k) => {
    const [x, y] = onCanvas(voxel, view);
    pen.strokeStyle = label === chosen() ? "#fff" : lines.get(label).colour;
    pen.beginPath();
    pen.arc(x, y, 9, 0, 2 * Math.PI);
    if (moved || label === chosen()) pen.stroke();
    if (!k && (byId("names").checked || label === chosen())) {
      pen.fillText(nameOf(label), x + 9, y - 9);
    }
  });
}

const paint = serial(async () => {
  const picture = shown();
  const [own, after, masks] = await Promise.all(
    [picture.own, picture.after, picture.labels].map(decoded),
  );
  const [pen, steady] = [canvas, byId("after")].map((each) => each.getContext("2d"));
  steady.drawImage(after, 0, 0, steady.canvas.width, steady.canvas.height);
  pen.drawImage(own, 0, 0, canvas.width, canvas.height);
  if (byId("overlay").checked) {
    pen.drawImage(coloured(masks, picture.frame), 0, 0, canvas.width, canvas.height);
  }
  for (const label of labels) mark(pen, picture, label);
  const found = labels.filter((label) => placeOf(picture, label)).length;
  const more = labels.length ? ` · ${found} of ${labels.length} labels found` : "";
  describe(picture.frame, more, Boolean(data.rows[picture.frame].advice));
  paintTraces(picture.frame, chosen());
});

function show() {
  for (const option of [...chooser.options, ...byId("other").options]) {
    option.text = nameOf(Number(option.value));
  }
  byId("name").value = labels.length ? nameOf(chosen()) : "";
  byId("from").value = shown().frame;
  paint();
}

function goTo(frame, label = chosen()) {
  const gaps = data.pictures.map((picture) => Math.abs(picture.frame - frame));
  slider.value = gaps.indexOf(Math.min(...gaps));
  chooser.value = label;
  show();
}

function step(way, wanted = () => true) {
  const frames = data.pictures.map(({ frame }) => frame).filter(wanted);
  const ahead = (frame) => (frame - shown().frame) * way > 0;
  goTo((way > 0 ? frames.find(ahead) : frames.findLast(ahead)) ?? shown().frame);
}

function play() {
  const advance = () =>
    goTo(data.pictures[(Number(slider.value) + 1) % data.pictures.length].frame);
  playing = playing ? clearInterval(playing) : setInterval(advance, 100);
  byId("play").textContent = playing ? "Pause" : "Play";
}

// The chosen label goes to the pointer in one projection, and keeps its depth.
function place(view, { x, y }, joined) {
  const voxel = [...(placeOf(shown(), chosen()) ?? data.sides.map((side) => (side - 1) / 2))];
  view.axes.forEach((axis, k) => {
    const index = ([x, y][k] / ZOOM - view.corner[k]) / data.scale[axis] - 0.5;
    voxel[axis] = Number(clamp(index, 0, data.sides[axis] - 1).toFixed(2));
  });
  put(shown().frame, chosen(), voxel, joined);
}

function take(event) {
  if (!labels.length) return;
  if (playing) play();
  const point = pointOf(event);
  const view = data.views.findLast(
    ({ corner: [x, y] }) => point.x >= x * ZOOM && point.y >= y * ZOOM,
  );
  const gaps = labels.map((label) => {
    const voxel = placeOf(shown(), label);
    const [x, y] = voxel ? onCanvas(voxel, view) : [Infinity, 0];
    return Math.hypot(x - point.x, y - point.y);
  });
  const nearest = Math.min(...gaps) < GRIP ? labels[gaps.indexOf(Math.min(...gaps))] : undefined;
  document.activeElement.blur();
  if (event.shiftKey) {
    byId("other").value = nearest ?? byId("other").value;
  } else if (nearest !== undefined) {
    goTo(shown().frame, nearest);
    scrollToTrace(nearest);
    canvas.setPointerCapture(event.pointerId);
    grip = { view, point, moved: false };
  } else if (!placeOf(shown(), chosen())) {
    place(view, point, false);
  }
}

function drag(event) {
  const point = pointOf(event);
  if (!grip || (!grip.moved && Math.hypot(point.x - grip.point.x, point.y - grip.point.y) < 3))
    return;
  place(grip.view, point, grip.moved);
  grip.moved = true;
}

function swapChosen() {
  const [other, frame] = [Number(byId("other").value), Math.round(byId("from").value)];
  if (other !== chosen()) swap(clamp(frame, 0, data.rows.length - 1), chosen(), other);
}

const absent = () => labels.length && put(shown().frame, chosen(), null);
const flagged = (frame) => data.rows[frame].advice;
onClicks({ play, absent, swap: swapChosen });
onKeys({
  ArrowLeft: () => step(-1),
  ArrowRight: () => step(1),
  "Shift+ArrowLeft": () => step(-1, flagged),
  "Shift+ArrowRight": () => step(1, flagged),
  p: play,
  x: absent,
});
onLinks(goTo);
onTraces(goTo);
for (const id of ["slider", "overlay", "names", "label"]) byId(id).addEventListener("input", show);
byId("name").addEventListener("change", ({ target }) => rename(chosen(), target.value.trim()));
canvas.addEventListener("pointerdown", take);
canvas.addEventListener("pointermove", drag);
canvas.addEventListener("lostpointercapture", () => {
  grip = null;
});
slider.value = data.pictures.findIndex(({ frame }) => frame === data.atlas);
start({ ...rules, show });
