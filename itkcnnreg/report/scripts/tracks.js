// Each label's name, place and trace under the corrections.
// Points name a label as the tracker knows it; swaps then exchange the numbers of two tracks.

import { change, corrections } from "history";
import { data } from "page";

export const lines = new Map(data.lines.map((line) => [line.label, line]));
export const nameOf = (label) => corrections.names[label] ?? lines.get(label).name;

// The track that a label shows in a frame; or, the other way, the label that shows a track.
function through(swaps, frame, label) {
  let found = label;
  for (const [start, a, b] of swaps) {
    if (start <= frame && (found === a || found === b)) found = a + b - found;
  }
  return found;
}

const trackOf = (frame, label) => through(corrections.swaps.toReversed(), frame, label);

// Which of the written labels this one now is.
export const writtenAs = (frame, label) =>
  through(data.earlier.swaps, frame, trackOf(frame, label));

// A point that was set on this page, null if the label was marked absent, or else undefined.
export function pending(frame, label) {
  const [now, before] = [corrections, data.earlier].map(
    ({ points }) => points[frame]?.[trackOf(frame, label)],
  );
  return JSON.stringify(now) === JSON.stringify(before) ? undefined : now;
}

// In voxels.
export function placeOf({ frame, centres }, label) {
  const point = pending(frame, label);
  return point === undefined ? centres[writtenAs(frame, label)] : point;
}

export function traceOf(label) {
  return lines.get(label).values.map((_, k) => {
    const frame = k * data.stride;
    if (pending(frame, label) === null) return null;
    return lines.get(writtenAs(frame, label)).values[k] ?? null;
  });
}

export function put(frame, label, point, joined) {
  const track = trackOf(frame, label);
  change(({ points }) => {
    points[frame] = { ...points[frame], [track]: point };
  }, joined);
}

export const swap = (frame, a, b) => change(({ swaps }) => swaps.push([frame, a, b]));

export function rename(label, name) {
  change(({ names }) => {
    if (name) names[label] = name;
    else delete names[label];
  });
}

// Each correction as a line of text, by which two sets of them compare.
const listed = ({ points, swaps, names }) => [
  ...Object.entries(points).flatMap(([frame, own]) =>
    Object.entries(own).map((each) => `${frame} ${each}`),
  ),
  ...swaps.map((each, k) => `swap ${k} ${each}`),
  ...Object.entries(names).map((each) => `name ${each}`),
];

function check({ points, swaps, names }) {
  const refuse = (fault) => {
    throw new Error(fault);
  };
  const frame = (k) => (/^\d+$/.test(k) && data.rows[k]) || refuse(`there is no frame ${k}`);
  const label = (k) => lines.has(Number(k)) || refuse(`there is no label ${k}`);
  for (const [time, own] of Object.entries(points)) {
    for (const [key, at] of Object.entries(own)) {
      const whole = at === null || (at.length === data.scale.length && at.every(Number.isFinite));
      if (!(frame(time) && label(key) && whole)) refuse(`a point in frame ${time} is malformed`);
    }
  }
  for (const each of swaps) {
    if (!(each.length === 3 && each.every(Number.isInteger))) refuse("a swap is malformed");
    frame(each[0]) && each.slice(1).every(label);
  }
  for (const [key, name] of Object.entries(names)) {
    if (!(label(key) && typeof name === "string")) refuse(`the name of ${key} is no text`);
  }
}

export const rules = {
  empty: data.earlier,
  check,
  count(own) {
    const [now, before] = [own, data.earlier].map(listed);
    return now.filter((line) => !before.includes(line)).length || before.length - now.length;
  },
  merge(earlier, later) {
    for (const [frame, own] of Object.entries(later.points)) {
      earlier.points[frame] = { ...earlier.points[frame], ...own };
    }
    const shared = later.swaps.findIndex((each, k) => String(each) !== String(earlier.swaps[k]));
    if (shared >= 0) earlier.swaps.push(...later.swaps.slice(shared));
    Object.assign(earlier.names, later.names);
  },
};
