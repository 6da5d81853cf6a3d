const [width, height] = data.size;

async function pixelsOf(source) {
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(await decoded(source), 0, 0);
  return context.getImageData(0, 0, width, height);
}

// The nearest earlier section with tissue in it; the first section takes the next one.
function neighbourOf(index) {
  const order = [...data.rows.keys()].sort((a, b) => data.rows[a].plane - data.rows[b].plane);
  const place = order.indexOf(index);
  const shown = (k) => !["blank", "excluded"].includes(data.rows[k].status);
  return order.slice(0, place).findLast(shown) ?? order[place + 1];
}

async function picture(stage, index) {
  const own = await pixelsOf(data[stage][index]);
  const source = data.fixed ?? data[stage][neighbourOf(index)];
  if (overlay.checked && source && ["before", "after"].includes(stage)) {
    const a = own.data;
    const b = (await pixelsOf(source)).data;
    for (let i = 0; i < a.length; i += 4) {
      a[i] = a[i + 2] = (a[i] + a[i + 1] + a[i + 2]) / 3;
      a[i + 1] = (b[i] + b[i + 1] + b[i + 2]) / 3;
    }
  }
  return own;
}

async function show() {
  const index = Number(slider.value);
  const turn = ++latest;
  const stages = ["before", "after", "checks", "support", "mesh", "change"].filter((stage) => stage in data);
  const pictures = await Promise.all(stages.map((stage) => picture(stage, index)));
  if (turn !== latest) return;
  stages.forEach((stage, k) => {
    document.getElementById(stage).getContext("2d").putImageData(pictures[k], 0, 0);
  });
  const row = data.rows[index];
  describe(index, ` · turned ${row.angle.toFixed(1)}°`);
  document.getElementById("field").textContent = row.field ?? "";
}

document.addEventListener("click", (event) => {
  if (event.target.dataset.section === undefined) return;
  slider.value = event.target.dataset.section;
  document.getElementById("sections").scrollIntoView();
  show();
});
slider.value = Math.floor(data.rows.length / 2);
show();
