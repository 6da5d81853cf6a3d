"""From what a user calls a method to that method."""

import re
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import field_peers, linear_peers
from .methods import (
    STAGES,
    Answer,
    FieldPeer,
    Function,
    Job,
    LinearPeer,
    Method,
    Ours,
    Package,
    Unmoved,
    split_kind,
)

_SIMPLE, _ANTS = Package("SimpleITK", "SimpleITK"), Package("ants", "antspyx")
_ELASTIX, _GREEDY = Package("itk", "itk-elastix"), Package("picsl_greedy", "picsl-greedy")
PEERS: dict[str, LinearPeer | FieldPeer] = {
    "sift": LinearPeer(Package("cv2", "opencv-python-headless", (2,)), linear_peers.sift, False),
    "pystackreg": LinearPeer(Package("pystackreg", "pystackreg", (2,)), linear_peers.stackreg),
    "itk-mattes": LinearPeer(_SIMPLE, linear_peers.itk_mattes),
    "elastix": LinearPeer(_ELASTIX, linear_peers.elastix, tuned=True),
    "elastix-default": LinearPeer(_ELASTIX, linear_peers.elastix),
    "greedy-search": LinearPeer(_GREEDY._replace(dimensions=(3,)), linear_peers.greedy_search),
    "demons": FieldPeer(_SIMPLE, field_peers.demons),
    "bspline": FieldPeer(_SIMPLE, field_peers.bspline),
    "syn": FieldPeer(_ANTS, field_peers.syn),
    "syn-cc": FieldPeer(_ANTS, partial(field_peers.syn, syn_metric="CC", syn_sampling=4)),
    "greedy": FieldPeer(_GREEDY, field_peers.greedy),
    "convexadam": FieldPeer(
        Package("convexAdam", "--no-deps convexadam", (3,)), field_peers.convexadam
    ),
    "fireants": FieldPeer(Package("fireants", "--no-deps fireants", (3,)), field_peers.fireants),
}
_VARIANTS = "elastix-default", "syn-cc"  # which run only when they are named
_SHIPPED = Path(__file__).parents[1] / "networks" / "shipped"


def methods_of(given: Any, jobs: list[Job]) -> dict[str, Method]:
    """By name. `jobs` has one of each kind, and chooses among the defaults and the peers."""

    def fitting(names: Iterable[str]) -> list[str]:
        return [name for name in names if not all(map(_named(name).unfit, jobs))]

    if isinstance(given, Mapping):
        methods = {str(name): _method(each) for name, each in given.items()}
        given = []
    else:
        methods, given = {}, fitting(STAGES) if given is None else given
    given = (
        [*map(str.strip, given.split(","))]
        if isinstance(given, str)
        else [given]
        if callable(given)
        else given
    )
    for number, each in enumerate(given, 1):
        if each == "peers":
            methods |= {name: PEERS[name] for name in fitting(PEERS) if name not in _VARIANTS}
        elif isinstance(each, str | Path):
            methods[str(each)] = _method(each)
        else:
            name = getattr(each, "__name__", "<")
            methods[f"method {number}" if name[0] == "<" or name in methods else name] = _method(
                each
            )
    if not methods:
        raise InputError("methods: give at least one that is installed and fits these cases")
    return methods


def _method(given: Any) -> Method:
    if isinstance(given, Method):
        return given
    if isinstance(given, str | Path):
        return _named(str(given))
    if isinstance(given, Mapping):
        return Ours([], dict(given))
    if isinstance(given, list | tuple):
        return Ours([], {"stages": given})
    if callable(given):
        return Function(given)
    raise InputError(
        f"methods: a {type(given).__name__} is none; give a name, a function, a list of stages or "
        "the keywords of register"
    )


def _named(text: str) -> Method:
    if text == "none":
        return Unmoved()
    if found := re.fullmatch(r"(.+\.py):(\w+)", text):
        if not (path := Path(found[1])).is_file():
            raise InputError(f"{path}: no such file")
        return InFile(path.absolute(), found[2])
    *before, last = steps = [text] if Path(text).is_file() else text.split("+")
    name, kind = split_kind(last)
    if isinstance(peer := PEERS.get(name), FieldPeer) and not kind:
        return replace(peer, start=_checked(before) or peer.start)
    if isinstance(peer, LinearPeer) and not before and kind in ("", "rigid", "affine"):
        return replace(peer, affine=kind == "affine")
    return Ours(_checked(steps), {})


def _checked(steps: list[str]) -> list[str]:
    shipped = [path.stem for path in sorted(_SHIPPED.glob("*.safetensors"))]
    for step in steps:
        name = split_kind(step)[0]
        if name in PEERS:
            raise InputError(
                f"method {step}: a linear peer runs alone, as rigid or affine, and a deformable "
                "one comes last"
            )
        if name not in (*STAGES, *shipped) and not Path(name).is_file():
            raise InputError(
                f"method {step!r}: is no model file or FILE.py:FUNCTION, nor one of "
                f"{', '.join([*STAGES, *shipped, *PEERS, 'peers', 'none'])}"
            )
    return steps


@dataclass
class InFile(Method):
    """A function in a file of the user's, which is run only in the method's own process."""

    path: Path
    name: str

    def load(self) -> None:
        _function_in(self.path, self.name)

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        return Function(_function_in(self.path, self.name)).prepare(job, threads)


@cache
def _function_in(path: Path, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(path.parent))
    if not callable(function := runpy.run_path(str(path)).get(name)):
        raise InputError(f"{path}: has no function {name}")
    return function
