const [names, plot] = ["names", "plot"].map((id) => document.getElementById(id));
const byLabel = new Map(data.lines.map((line) => [line.label, line]));
const [LEFT, RIGHT, ROW] = [190, 170, 80];
const step = (plot.width - LEFT - RIGHT) / data.rows.length;
const across = (frame) => LEFT + (frame + 0.5) * step;
const traces = drawTraces();

function drawTraces() {
  const canvas = new OffscreenCanvas(plot.width, plot.height);
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#f7d4d6";
  data.rows.forEach((row, k) => {
    if (row.status !== "ok") pen.fillRect(LEFT + k * step, 0, Math.max(step, 2), plot.height);
  });
  const sure = data.rows.filter((_, k) => k % data.stride === 0).map((row) => row.confidence);
  const first = { name: "confidence", colour: "#59636e", values: sure, ends: [0, 1] };
  const lines = [first, ...data.shifts, ...data.lines.filter((line) => line.values.length)];
  Object.assign(pen, { lineWidth: 2.5, lineCap: "round", lineJoin: "round", textBaseline: "middle" });
  lines.forEach((line, row) => {
    const known = line.ends ?? line.values.filter((value) => value !== null);
    const [low, high] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0]));
    const down = (value) => (row + 0.9 - (0.8 * (value - low)) / (high - low || 1)) * ROW;
    pen.strokeStyle = line.colour;
    pen.beginPath();
    line.values.forEach((value, k) => {
      if (value === null) return;
      if ((line.values[k - 1] ?? null) === null) pen.moveTo(across(k * data.stride) - 1, down(value));
      pen.lineTo(across(k * data.stride), down(value));
    });
    pen.stroke();
    Object.assign(pen, { fillStyle: "#1d2329", font: "28px system-ui, sans-serif" });
    pen.fillText(line.name, 0, (row + 0.5) * ROW, LEFT - 15);
    Object.assign(pen, { fillStyle: "#59636e", font: "22px system-ui, sans-serif" });
    const range = known.length ? `${+low.toPrecision(2)} to ${+high.toPrecision(2)}` : "never found";
    pen.fillText(range, plot.width - RIGHT + 12, (row + 0.5) * ROW, RIGHT - 12);
  });
  return canvas;
}

function paint(id, image, alpha) {
  const canvas = document.getElementById(id);
  const pen = canvas.getContext("2d");
  Object.assign(pen, { globalAlpha: alpha, imageSmoothingEnabled: alpha === 1 });
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  pen.globalAlpha = 1;
  return pen;
}

async function show() {
  const shown = data.pictures[Number(slider.value)];
  const turn = ++latest;
  const [own, after, labels] = await Promise.all([shown.own, shown.after, shown.labels].map(decoded));
  if (turn !== latest) return;
  paint("after", after, 1);
  const pen = paint("own", own, 1);
  if (overlay.checked) paint("own", labels, 0.55);
  if (names.checked) {
    const zoom = pen.canvas.width / own.width;
    Object.assign(pen, { fillStyle: "#fff", font: "22px system-ui, sans-serif" });
    for (const [label, x, y] of shown.centres) {
      pen.fillText(byLabel.get(label).name, x * zoom + 12, y * zoom - 12);
    }
  }
  describe(shown.frame, byLabel.size ? ` · ${shown.centres.length} of ${byLabel.size} labels found` : "");
  const lines = plot.getContext("2d");
  lines.clearRect(0, 0, plot.width, plot.height);
  lines.drawImage(traces, 0, 0);
  lines.fillRect(across(shown.frame) - 1, 0, 2, plot.height);
}

function goTo(frame) {
  const gaps = data.pictures.map((picture) => Math.abs(picture.frame - frame));
  slider.value = gaps.indexOf(Math.min(...gaps));
  show();
}

names.addEventListener("change", show);
document.addEventListener("click", (event) => {
  const place = ((event.offsetX * plot.width) / plot.clientWidth - LEFT) / step - 0.5;
  const onMap = (event.offsetX / event.target.clientWidth) * data.rows.length - 0.5;
  const frame = { plot: place, map: onMap }[event.target.id] ?? event.target.dataset.section;
  if (frame === undefined) return;
  goTo(Number(frame));
  document.getElementById("sections").scrollIntoView();
});
goTo(data.atlas);
