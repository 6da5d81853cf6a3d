const data = JSON.parse(document.getElementById("data").textContent);
const [slider, overlay, caption] = ["slider", "overlay", "caption"].map((id) => document.getElementById(id));
let latest = 0; // of the calls of `show`, so that a slow one does not paint over a later one

async function decoded(source) {
  const image = new Image();
  image.src = source;
  await image.decode();
  return image;
}

function describe(index, more) {
  const row = data.rows[index];
  caption.textContent = `${index}: ${row.name} · ${row.status} · confidence ${row.confidence.toFixed(2)}${more}`;
  caption.classList.toggle("flag", Boolean(row.advice));
}

slider.addEventListener("input", show);
overlay.addEventListener("change", show);
