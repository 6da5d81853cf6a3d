// The plot of confidence, motion and each label's trace, with a line at the frame that is shown.

import { corrections } from "history";
import { byId, data, pointOf } from "page";
import { nameOf, traceOf } from "tracks";

const plot = byId("plot");
const [LEFT, RIGHT, ROW, GREY] = [190, 170, 60, "#59636e"];
const step = (plot.width - LEFT - RIGHT) / data.rows.length;
const across = (frame) => LEFT + (frame + 0.5) * step;
const sure = data.rows.filter((_, k) => k % data.stride === 0).map((row) => row.confidence);
const figures = [{ name: "confidence", values: sure, ends: [0, 1] }, ...data.shifts];
const plotted = data.lines.filter((line) => line.values.length);
const drawn = { canvas: new OffscreenCanvas(plot.width, plot.height) };

function drawLine(pen, { name, values, ends, colour = GREY }, row) {
  const known = ends ?? values.filter((value) => value !== null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const down = (value) => (row + 0.9 - (0.8 * (value - low)) / (high - low || 1)) * ROW;
  pen.strokeStyle = colour;
  pen.beginPath();
  values.forEach((value, k) => {
    if (value === null) return;
    if ((values[k - 1] ?? null) === null) pen.moveTo(across(k * data.stride) - 1, down(value));
    pen.lineTo(across(k * data.stride), down(value));
  });
  pen.stroke();
  Object.assign(pen, { fillStyle: "#1d2329", font: "28px system-ui, sans-serif" });
  pen.fillText(name, 0, (row + 0.5) * ROW, LEFT - 15);
  Object.assign(pen, { fillStyle: GREY, font: "22px system-ui, sans-serif" });
  const range = known.length ? `${+low.toPrecision(2)} to ${+high.toPrecision(2)}` : "never found";
  pen.fillText(range, plot.width - RIGHT + 12, (row + 0.5) * ROW, RIGHT - 12);
}

function drawAll(pen) {
  pen.clearRect(0, 0, plot.width, plot.height);
  pen.fillStyle = "#f7d4d6";
  data.rows.forEach((row, k) => {
    if (row.advice) pen.fillRect(LEFT + k * step, 0, Math.max(step, 2), plot.height);
  });
  Object.assign(pen, { lineWidth: 2.5, lineJoin: "round", textBaseline: "middle" });
  const own = plotted.map(({ label, colour }) => ({
    colour,
    name: nameOf(label),
    values: traceOf(label),
  }));
  for (const [row, line] of [...figures, ...own].entries()) drawLine(pen, line, row);
}

const rowOf = (label) => figures.length + plotted.findIndex((line) => line.label === label);

export function paintTraces(frame, chosen) {
  if (drawn.under !== corrections) drawAll(drawn.canvas.getContext("2d"));
  drawn.under = corrections;
  const pen = plot.getContext("2d");
  pen.clearRect(0, 0, plot.width, plot.height);
  pen.fillStyle = "#e4eefa";
  if (rowOf(chosen) >= figures.length) pen.fillRect(0, rowOf(chosen) * ROW, plot.width, ROW);
  pen.drawImage(drawn.canvas, 0, 0);
  pen.fillStyle = "#1d2329";
  pen.fillRect(across(frame) - 1, 0, 2, plot.height);
}

export function scrollToTrace(label) {
  const box = plot.parentElement;
  box.scrollTop = (rowOf(label) * ROW * plot.clientWidth) / plot.width - box.clientHeight / 2;
}

// A click on a trace or on the heat map gives its frame and its label.
export function onTraces(goTo) {
  plot.addEventListener("click", (event) => {
    const { x, y } = pointOf(event);
    goTo((x - LEFT) / step - 0.5, plotted[Math.floor(y / ROW) - figures.length]?.label);
  });
  byId("map")?.addEventListener("click", ({ offsetX, offsetY, target }) => {
    const row = Math.floor((offsetY / target.clientHeight) * data.lines.length);
    goTo((offsetX / target.clientWidth) * data.rows.length - 0.5, data.lines[row]?.label);
    byId("sections").scrollIntoView();
  });
}
