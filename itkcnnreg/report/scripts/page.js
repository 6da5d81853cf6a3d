// What every page's script needs: its data, its pictures, its keys and its caption.

export const byId = (id) => document.getElementById(id);
export const data = JSON.parse(byId("data").textContent);
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export async function decoded(source) {
  const bytes = atob(source.slice(source.indexOf(",") + 1));
  const array = new Uint8Array(bytes.length);
  for (let k = 0; k < bytes.length; k++) array[k] = bytes.charCodeAt(k);
  return createImageBitmap(new Blob([array]));
}

let painting = 0;

// A painter that never runs twice at once, and runs again if it was called meanwhile.
export function serial(paint) {
  let [busy, stale] = [false, false];
  return async () => {
    stale = true;
    if (busy) return;
    busy = true;
    document.body.ariaBusy = ++painting > 0;
    try {
      while (stale) {
        stale = false;
        await paint();
      }
    } finally {
      busy = false;
      document.body.ariaBusy = --painting > 0;
    }
  };
}

// Where a pointer's event lies, in its canvas's own pixels.
export function pointOf(event) {
  const canvas = event.currentTarget;
  const box = canvas.getBoundingClientRect();
  return new DOMPoint(
    ((event.clientX - box.left) * canvas.width) / box.width,
    ((event.clientY - box.top) * canvas.height) / box.height,
  );
}

// Keys such as "f", "Shift+ArrowLeft" or "Ctrl+z". A field that needs a key keeps it.
export function onKeys(actions) {
  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const held = event.ctrlKey || event.metaKey;
    const name = key.length === 1 ? key.toLowerCase() : key;
    const action = actions[`${held ? "Ctrl+" : ""}${event.shiftKey ? "Shift+" : ""}${name}`];
    const steps = target.matches("select, [type=range]:not(#slider)") && key.startsWith("Arrow");
    if (!action || event.altKey || steps || target.matches("[type=text], [type=number]")) return;
    event.preventDefault();
    action();
  });
}

export function onClicks(actions) {
  for (const [id, action] of Object.entries(actions)) byId(id)?.addEventListener("click", action);
}

// Links, thumbnails and points of plots name a section or frame to go to.
export function onLinks(goTo) {
  document.addEventListener("click", (event) => {
    const index = event.target.closest("[data-section]")?.dataset.section;
    if (index === undefined) return;
    goTo(Number(index));
    byId("sections").scrollIntoView();
  });
}

export function describe(index, more, flagged) {
  const row = data.rows[index];
  const confidence = row.confidence.toFixed(2);
  byId("caption").textContent =
    `${index}: ${row.name} · ${row.status} · confidence ${confidence}${more}`;
  byId("caption").classList.toggle("flag", flagged);
  byId("reason").textContent = flagged ? row.advice : "";
}

// Sliders that set a style variable of the page: brightness, contrast and zoom.
for (const slider of document.querySelectorAll("[data-style]")) {
  slider.addEventListener("input", () => {
    const { style } = slider.dataset;
    slider.closest("section").style.setProperty(`--${style}`, 2 ** slider.value);
  });
}
