// The corrections made so far: undo and redo, keeping them over a reload, saving and loading.
// They are one object with the fields of corrections.json, so each page defines its own.

import { byId, data, onClicks, onKeys } from "page";

const HEADER = { format: 1, kind: data.kind, result: data.result };
const KEY = `itkcnnreg corrections ${data.result} ${JSON.stringify(data.earlier)}`;
const [past, future] = [[], []];
let page;
let saves = { count: 0 };

export let corrections;

// `empty` is what the result already has, `check` throws on malformed ones, `merge` adds some to others, and
// `count` and `show` say what they are.
export function start(own) {
  page = own;
  let kept = page.empty;
  try {
    kept = checked(JSON.parse(localStorage.getItem(KEY)));
  } catch {
    // None were kept, or this browser keeps nothing for files.
  }
  become(kept);
}

// `edit` changes a copy. Changes that are `joined` to the last are undone with it.
export function change(edit, joined = false) {
  const copy = structuredClone(corrections);
  edit(copy);
  if (!joined) past.push(corrections);
  future.length = 0;
  become(copy);
}

function become(next) {
  corrections = next;
  const count = page.count(next);
  let warning = "";
  try {
    if (count) localStorage.setItem(KEY, JSON.stringify({ ...HEADER, ...next }));
    else localStorage.removeItem(KEY);
  } catch {
    warning = "This browser will not keep them over a reload, so save them.";
  }
  byId("count").textContent = `${count || "No"} correction${count === 1 ? "" : "s"}`;
  byId("message").textContent = count ? warning : "";
  byId("undo").disabled = !past.length;
  byId("redo").disabled = !future.length;
  byId("save").disabled = byId("apply").hidden = !count;
  byId("command").textContent = command(fileName(false));
  page.show();
}

function step(from, to) {
  if (!from.length) return;
  to.push(corrections);
  become(from.pop());
}

function checked(content) {
  const { format, kind, result, ...rest } = content ?? {};
  if (!Number.isInteger(format) || !result) throw new Error("it holds no corrections");
  if (format > HEADER.format) throw new Error(`format ${format} needs a newer itkcnnreg`);
  if (kind !== data.kind || result !== data.result) throw new Error("it is for another result");
  const unknown = Object.keys(rest).find((name) => !(name in page.empty));
  if (unknown) throw new Error(`"${unknown}" is no correction`);
  const whole = { ...page.empty, ...rest };
  page.check(whole);
  return whole;
}

async function load({ target }) {
  const [file] = target.files;
  try {
    const loaded = checked(JSON.parse(await file.text()));
    change((copy) => page.merge(copy, loaded));
  } catch (error) {
    byId("message").textContent = `${file.name} was not loaded: ${error.message}.`;
  }
  target.value = "";
}

// Each save that differs gets a name of its own, or else the browser would choose one, and the
// command would apply the earlier file.
function fileName(saving) {
  const [key, text] = [`itkcnnreg saves ${data.result}`, JSON.stringify(corrections)];
  try {
    saves = JSON.parse(localStorage.getItem(key)) ?? saves;
  } catch {
    // This page's own count serves.
  }
  const count = saves.count + (saves.text !== text);
  if (saving) {
    saves = { count, text };
    try {
      localStorage.setItem(key, JSON.stringify(saves));
    } catch {
      // As above.
    }
  }
  return count > 1 ? `corrections-${count}.json` : "corrections.json";
}

function save() {
  const text = JSON.stringify({ ...HEADER, ...corrections }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: fileName(true) }).click();
}

// The command names the folder where this page lies now, quoted for this system's shell.
function command(file) {
  const path = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "");
  const windows = /^\/[A-Za-z]:/.test(path);
  const folder = windows ? path.slice(1) : path;
  const quoted = (word) => {
    if (/^[\w./:=,-]+$/.test(word)) return word;
    return windows ? `"${word}"` : `'${word.replaceAll("'", "'\\''")}'`;
  };
  const applied = ["--corrections", file, "-o"];
  const words =
    data.kind === "movie"
      ? data.command && ["track", ...data.command, ...applied, folder, "--overwrite"]
      : ["finish", folder, ...applied, `${folder}-corrected`, "--overwrite"];
  if (!words) return `call track as before, with corrections="${file}"`;
  return ["itkcnnreg", ...words].map(quoted).join(" ");
}

const [undo, redo] = [() => step(past, future), () => step(future, past)];
onClicks({ undo, redo, save, open: () => byId("load").click() });
onKeys({ "Ctrl+z": undo, "Ctrl+Shift+z": redo, "Ctrl+y": redo, "Ctrl+s": save });
byId("load").addEventListener("change", load);
