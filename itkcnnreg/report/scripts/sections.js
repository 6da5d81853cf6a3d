// Where each section lies under the corrections, and how it is drawn there.
// A pose takes the aligned plane to a section, as its transform does.

import { change, corrections } from "history";
import { data, decoded } from "page";

const matrixOf = ([[a, c, e], [b, d, f]]) => new DOMMatrix([a, b, c, d, e, f]);
const rowsOf = ({ a, b, c, d, e, f }) => [
  [a, c, e],
  [b, d, f],
];
const view = matrixOf(data.view); // from the pictures' pixels to the aligned plane
const SWITCHES = ["locked", "follow", "exclude", "accept"];
const bitmaps = new Map();
let solved = {};

export const written = [...data.rows.keys()].sort(
  (a, b) => data.rows[a].plane - data.rows[b].plane,
);
export const order = () => corrections.order ?? written;
export const ruling = (index) => corrections.sections[index] ?? {};
export const excluded = (index) =>
  ruling(index).exclude || (data.rows[index].status === "excluded" && !ruling(index).transform);
export const flagged = (index) => {
  const { accept, exclude, transform } = ruling(index);
  return Boolean(data.rows[index].advice) && !(accept || exclude || transform);
};

export function summary(index) {
  const { transform, exclude, accept } = ruling(index);
  const words = [exclude && "to be excluded", transform && "placed", accept && "accepted"];
  return words.filter(Boolean).join(", ");
}

export function pose(index) {
  if (solved.under !== corrections) {
    solved = { under: corrections, poses: [] };
    let carried = new DOMMatrix();
    for (const k of order()) {
      const [old, { transform, follow, exclude }] = [matrixOf(data.rows[k].pose), ruling(k)];
      solved.poses[k] = transform ? matrixOf(transform) : old.multiply(carried);
      if (transform && follow && !exclude) carried = old.inverse().multiply(solved.poses[k]);
    }
  }
  return solved.poses[index];
}

// Set fields of a section's ruling; one that is false is dropped.
export function rule(index, fields, joined, more) {
  change((copy) => {
    const entries = Object.entries({ ...copy.sections[index], ...fields });
    copy.sections[index] = Object.fromEntries(entries.filter(([, value]) => value));
    if (!Object.keys(copy.sections[index]).length) delete copy.sections[index];
    more?.(copy);
  }, joined);
}

export const asItLies = (index) => rowsOf(pose(index));

// Move a section by a matrix in the pictures' pixels.
export function move(index, motion, joined) {
  const moved = pose(index).multiply(view).multiply(motion.inverse()).multiply(view.inverse());
  rule(index, { transform: rowsOf(moved), exclude: false }, joined);
}

export async function bitmap(source) {
  if (!bitmaps.has(source)) bitmaps.set(source, decoded(source));
  return bitmaps.get(source);
}

// A section's picture, and the matrix that lays it: as aligned, or else as it was scanned.
// One that keeps its field has a picture that is already warped.
export async function layer(index, before = false) {
  const row = data.rows[index];
  const warped = data.after && !before && !ruling(index).transform;
  const own = warped ? matrixOf(row.pose).multiply(view) : matrixOf(row.frame);
  const image = await bitmap((warped ? data.after : data.own)[index]);
  const placed = (before ? matrixOf(row.laid) : pose(index)).multiply(view);
  return { image, matrix: placed.inverse().multiply(own), fill: row.fill };
}

// Into a box of a canvas, through a further matrix.
export function draw(pen, { image, matrix, fill }, box, further = new DOMMatrix()) {
  pen.save();
  pen.beginPath();
  pen.rect(...box);
  pen.clip();
  pen.fillStyle = fill;
  pen.fill();
  pen.setTransform(further.multiply(matrix));
  pen.drawImage(image, 0, 0);
  pen.restore();
}

function check({ sections, order: given }) {
  const isRow = (row) => row?.length === 3 && row.every(Number.isFinite);
  for (const [key, { transform, ...rest }] of Object.entries(sections)) {
    if (!/^\d+$/.test(key) || !data.rows[key]) throw new Error(`there is no section ${key}`);
    const shaped = transform?.length === 2 && transform.every(isRow);
    if (transform !== undefined && !(shaped && matrixOf(transform).inverse().is2D)) {
      throw new Error(`the transform of section ${key} is malformed`);
    }
    for (const [name, value] of Object.entries(rest)) {
      if (SWITCHES.includes(name) && typeof value === "boolean") continue;
      throw new Error(`"${name}" of section ${key} is malformed`);
    }
  }
  if (given && String(given.toSorted((a, b) => a - b)) !== String([...data.rows.keys()])) {
    throw new Error("its order does not list each section once");
  }
}

export const rules = {
  empty: { sections: {}, order: null },
  check,
  count: ({ sections, order: given }) => Object.keys(sections).length || Number(Boolean(given)),
  merge(earlier, later) {
    Object.assign(earlier.sections, later.sections);
    earlier.order = later.order ?? earlier.order;
  },
};
