import errno
import json
import os
from pathlib import Path

import pytest
from support import refused

from itkcnnreg.io.staging import check_target, staged_file, staged_folder


def save(target, text, names=("aligned.mha", "transforms/0000.tfm"), overwrite=True, inputs=()):
    with staged_folder(target, overwrite=overwrite, inputs=inputs) as folder:
        (folder / "transforms").mkdir()
        (folder / "report.json").write_text(json.dumps({"format": text}))
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def content(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".written.json")
    return {p.relative_to(folder).as_posix(): p.read_text() for p in files}


def test_new_empty_and_current_folders(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for target in (Path(), tmp_path / "a" / "b"):
        save(target, "one", overwrite=False)
        with refused("--overwrite"):
            save(target, "two", overwrite=False)
        save(target, "two")
        assert sorted(content(target).values()) == ["two", "two", '{"format": "two"}']


def test_overwriting_keeps_additions_and_drops_stale_output(tmp_path):
    save(tmp_path, "old", ["aligned.mha", "transforms/0000.tfm", "transforms/0001.tfm"])
    for name in ("notes.txt", "transforms/mine.tfm", "aligned.nrrd"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        save(tmp_path, "new", ["aligned.nrrd", "transforms/0000.tfm"])
        assert content(tmp_path) == {
            **dict.fromkeys(["notes.txt", "transforms/mine.tfm", "previous-aligned.nrrd"], "mine"),
            **dict.fromkeys(["aligned.nrrd", "transforms/0000.tfm"], "new"),
            "report.json": '{"format": "new"}',
        }


@pytest.mark.parametrize("step", range(8))
def test_an_interrupted_swap_is_undone(tmp_path, monkeypatch, step):
    save(tmp_path, "old")
    before, rename, calls = content(tmp_path), Path.rename, iter(range(99))

    def interrupted(source, destination):
        rename(source, destination)
        if next(calls) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, "new")
    assert content(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_output(tmp_path):
    save(tmp_path / "out", "old")
    before = content(tmp_path)
    for stage, name in [
        (staged_folder, "out"),
        (staged_folder, "new"),
        (staged_file, "out/aligned.mha"),
    ]:
        with refused("No space"), stage(tmp_path / name, overwrite=True, inputs=[]) as path:
            (path / "half" if path.is_dir() else path).write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")
        assert content(tmp_path) == before


def test_file(tmp_path):
    target = tmp_path / "new" / "a.nii.gz"
    with staged_file(target, overwrite=False, inputs=[]) as path:
        path.write_text("one")
        assert path.name.endswith(".nii.gz")
        assert not target.exists()
    assert content(tmp_path) == {"new/a.nii.gz": "one"}
    with refused("--overwrite"):
        check_target(target, overwrite=False, inputs=[], folder=False)


def test_inputs_and_foreign_folders_are_never_replaced(tmp_path):
    out = tmp_path / "out"
    save(out, "old")
    (tmp_path / "link").symlink_to(out)
    volume = out / "aligned.mha"
    for target, inputs, folder, cause in [
        (out, [volume], True, "input"),
        (tmp_path / "link", [out], True, "input"),
        (volume, [tmp_path / "link" / "aligned.mha"], False, "input"),
        (volume, [out], False, "input"),
        (tmp_path, [], True, "not an itkcnnreg result"),
        (volume, [], True, "is a file"),
        (out, [], False, "is a folder"),
        (volume / "below", [], True, "not a writable folder"),
    ]:
        with refused(cause):
            check_target(target, overwrite=True, inputs=inputs, folder=folder)
    save(out, "new", inputs=[tmp_path])


def test_edited_files_are_kept_each_time(tmp_path):
    save(tmp_path, "old", ["aligned.mha", "mask.mha", "transforms/0000.tfm"])
    (tmp_path / "mask.mha").write_text("dlo")
    for edit in ("one", "two"):
        (tmp_path / "transforms/0000.tfm").write_text(edit)
        os.utime(tmp_path / "transforms/0000.tfm", (0, 0))
        os.utime(tmp_path / "aligned.mha", (2**32, 2**32))
        save(tmp_path, "new")
    assert content(tmp_path) == {
        **dict.fromkeys(["aligned.mha", "transforms/0000.tfm"], "new"),
        "previous-mask.mha": "dlo",
        "transforms/previous-0000.tfm": "one",
        "transforms/previous-previous-0000.tfm": "two",
        "report.json": '{"format": "new"}',
    }


@pytest.mark.parametrize("manifest", ['["aligned.mha", "transforms/0000.tfm", "report.json"]', ""])
def test_without_hashes_a_newer_file_is_kept(tmp_path, manifest):
    save(tmp_path, "old")
    (tmp_path / ".written.json").unlink()
    if manifest:
        (tmp_path / ".written.json").write_text(manifest)
    for path in tmp_path.rglob("*"):
        os.utime(path, (1000, 1000))
    (tmp_path / "aligned.mha").write_text("mine")
    save(tmp_path, "new")
    kept = {name: text for name, text in content(tmp_path).items() if "new" not in text}
    assert kept == {"previous-aligned.mha": "mine"}


def test_an_edited_zarr_is_kept_whole(tmp_path):
    names = ["a.zarr/.zattrs", "a.zarr/0/0", "a.zarr/0/1"]
    for text in ("first", "old", "new"):
        save(tmp_path, text, names)
        if text == "old":
            (tmp_path / "a.zarr/0/1").write_text("mine")
    kept = {name: text for name, text in content(tmp_path).items() if "new" not in text}
    assert kept == {f"previous-{n}": t for n, t in zip(names, ["old", "old", "mine"], strict=True)}


def test_a_zarr_is_not_empty_where_folders_have_no_size(tmp_path, monkeypatch):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr/.zattrs").write_text('{"itk_geometry": {}}')
    stat = Path.stat
    monkeypatch.setattr(
        Path, "stat", lambda path, **how: os.stat_result((*stat(path, **how)[:6], 0, 0, 0, 0))
    )
    with refused("--overwrite"):
        check_target(tmp_path / "a.zarr", overwrite=False, inputs=[], folder=False)
