// A section over its neighbours: in colour, blinking, as a checkerboard, or beside them.

import { byId, data, serial } from "page";
import { bitmap, draw, excluded, layer, order } from "sections";

const [width, height] = data.size;
const SQUARE = Math.ceil(Math.max(width, height) / 10);
const scratch = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
let blink = false;

export const landmarks = []; // in turn on the section and on its neighbour

// The nearest with tissue on the chosen sides. A section at an end takes the other side.
function neighbours(index) {
  const holds = (k) => !excluded(k) && data.rows[k].status !== "blank";
  const place = order().indexOf(index);
  const before = order().findLast((k, at) => at < place && holds(k));
  const after = order().find((k, at) => at > place && holds(k));
  const sides = { before: [before ?? after], after: [after ?? before], both: [before, after] };
  return sides[byId("against").value].filter((k) => k !== undefined);
}

async function references(index) {
  if (!data.fixed) return Promise.all(neighbours(index).map((k) => layer(k)));
  return [{ image: await bitmap(data.fixed), matrix: new DOMMatrix(), fill: "#000" }];
}

function meanOf(layers) {
  layers.forEach((each, k) => {
    scratch.globalAlpha = 1 / (k + 1);
    draw(scratch, each, [0, 0, width, height]);
  });
  return scratch.getImageData(0, 0, width, height);
}

function combine(mode, own, other) {
  const [a, b] = [own.data, other.data];
  const grey = (pixels, at) => (pixels[at] + pixels[at + 1] + pixels[at + 2]) / 3;
  for (let pixel = 0, at = 0; at < a.length; pixel++, at += 4) {
    const odd = (Math.floor((pixel % width) / SQUARE) + Math.floor(pixel / width / SQUARE)) % 2;
    if (mode === "colour") {
      a[at] = a[at + 2] = grey(a, at);
      a[at + 1] = grey(b, at);
    } else if (odd) {
      a.set(b.subarray(at, at + 3), at);
    }
  }
  return own;
}

function paintWith(id, pixels, side) {
  const pen = byId(id).getContext("2d");
  pen.putImageData(pixels, 0, 0);
  Object.assign(pen, { fillStyle: "#f08c14", font: `bold ${SQUARE / 2.5}px sans-serif` });
  landmarks.forEach(({ x, y }, k) => {
    if (k % 2 !== side) return;
    pen.fillRect(x - 2, y - 2, 4, 4);
    pen.fillText(Math.floor(k / 2) + 1, x + 4, y - 4);
  });
}

export const paint = serial(async () => {
  const index = order()[byId("slider").value];
  const [own, others] = await Promise.all([layer(index), references(index)]);
  const [first, second] = [meanOf([own]), meanOf(others)];
  const mode = byId("mode").value;
  const mixed = mode === "colour" || mode === "checkerboard";
  const plain = mode === "blink" && blink ? second : first;
  paintWith("section", mixed ? combine(mode, first, second) : plain, 0);
  paintWith("neighbour", second, 1);
  byId("neighbour").closest("figure").hidden = mode !== "landmarks";
});

setInterval(() => {
  blink = !blink;
  if (byId("mode").value === "blink") paint();
}, 450);
