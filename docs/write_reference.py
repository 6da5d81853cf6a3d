"""Write python.md from the signatures and docstrings of the Python interface."""

import dataclasses
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import itkcnnreg
import itkcnnreg.stages

PAGE = Path(__file__).with_name("python.md")
_LISTS = {"Args:": "Arguments:", "Attributes:": "Attributes:"}
_INTERNAL = "reusable", "take_from"  # by which `track` resumes


def reference() -> str:
    ours = {name: getattr(itkcnnreg, name) for name in itkcnnreg.__all__}
    parts = {
        "Functions": {name: each for name, each in ours.items() if inspect.isfunction(each)},
        "Classes": {name: each for name, each in ours.items() if inspect.isclass(each)},
        "Stages": {name: getattr(itkcnnreg.stages, name) for name in itkcnnreg.stages.__all__},
    }
    blocks = [
        "# Python reference",
        "`python docs/write_reference.py` writes this page from the docstrings. Functions and "
        "classes are in `itkcnnreg`, and stages in `itkcnnreg.stages`.",
    ]
    anchors, lines = Counter[str](), []
    for title, members in parts.items():
        links = []
        for name in sorted(members):  # `score` and `Score` share an anchor, which is then numbered
            anchor = f"{name.lower()}-{anchors[name.lower()]}".removesuffix("-0")
            links.append(f"[`{name}`](#{anchor})")
            anchors[name.lower()] += 1
        lines.append(f"- {title}: {', '.join(links)}")
    blocks.append("\n".join(lines))
    for title, members in parts.items():
        blocks.append(f"## {title}")
        for name, each in sorted(members.items()):
            # Results come from the functions, and are not made by hand.
            called = [_signature(name, each)] if title != "Classes" else []
            blocks += [f"### `{name}`", *called, *_prose(inspect.getdoc(each) or "")]
            blocks += _members(each) if title == "Classes" else []
    return "\n\n".join(blocks) + "\n"


def _signature(name: str, function: object) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(bare)}")
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def _prose(docstring: str) -> Iterator[str]:
    for paragraph in filter(None, docstring.split("\n\n")):
        heading, _, rest = paragraph.partition("\n")
        rest = textwrap.dedent(rest)
        if heading in _LISTS:
            yield _LISTS[heading]
            yield re.sub(r"(?m)^(\w[\w, ]*):", r"- `\1`:", rest)
        elif heading == "Returns:":
            yield f"Returns: {rest}"
        elif heading == "Example:" or heading.startswith(">>>"):
            example = rest if heading == "Example:" else paragraph
            yield f"```text\n{example.replace('  # doctest: +SKIP', '')}\n```"
        else:
            yield paragraph


def _members(kind: type) -> Iterator[str]:
    """The properties as a list, and then the methods that have a docstring."""
    public = {
        name: each
        for base in kind.__mro__[::-1]
        if base.__module__.startswith("itkcnnreg")
        for name, each in vars(base).items()
        if name[0] != "_" and name not in _INTERNAL
    }
    listed = []
    if dataclasses.is_dataclass(kind) and not any(each in kind.__doc__ for each in _LISTS):
        listed = [f"- `{field.name}`" for field in dataclasses.fields(kind)]
    for name, each in sorted(public.items()):
        if isinstance(each, property | cached_property):
            text = " ".join((inspect.getdoc(each) or "").split())
            listed.append(f"- `{name}`: {text}".removesuffix(": "))
    yield from ["\n".join(listed)] * bool(listed)
    for name in sorted(public):
        if inspect.isroutine(method := getattr(kind, name)) and callable(method) and method.__doc__:
            yield _signature(f"{kind.__name__}.{name}", method)
            yield from _prose(inspect.cleandoc(method.__doc__))


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
