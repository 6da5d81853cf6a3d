"""The methods that a benchmark runs: ours, other programs and the user's own functions."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module, metadata, util
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

import itkcnnreg

from ..core.displacement import chain
from ..core.foreground import find_foreground
from ..core.geometry import Grid, to_image
from ..core.grey import to_grey
from ..core.models import TransformModel, to_linear, to_matrix
from ..errors import InputError
from ..io.interop import checked_transform
from ..libraries import load_quickly
from .linear_peers import Match
from .starts import TURNS, cleaned, matched, pair_matcher


class Job(NamedTuple):
    """What a method is shown of a case."""

    images: Sequence[sitk.Image]  # the fixed and the moving one, or a stack's sections
    stack: bool = False
    any_angle: bool = True
    blank: Sequence[int] = ()  # sections that a chain is spared

    @property
    def dimension(self) -> int:
        return self.images[0].GetDimension()


class Answer(NamedTuple):
    transforms: Sequence[sitk.Transform]
    flagged: int | None = None  # how many of them the method itself doubts, if it can tell


class Method(ABC):
    """It is sent to a process of its own, which calls `load` once and then `prepare`."""

    def unfit(self, job: Job) -> str | None:
        """Why it cannot run on this."""
        return None

    def load(self) -> None:  # noqa: B027
        """Import what it needs."""

    @abstractmethod
    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        """The work that is timed."""


class Unmoved(Method):
    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        count = len(job.images) if job.stack else 1
        return lambda: Answer([sitk.TranslationTransform(job.dimension)] * count)


@dataclass
class Ours(Method):
    """`steps` are names of stages or of models; `options` go to `register` or `align_stack`."""

    steps: Sequence[str]
    options: dict[str, Any]

    def unfit(self, job: Job) -> str | None:
        chained = len(self.steps) > 1 or "deformable" in self.steps
        if job.stack and (chained or self.options.keys() & {"stages", "deformable"}):
            return "the stack trial takes one linear method"
        return None

    def load(self) -> None:
        load_quickly()
        import_module("..alignment", __package__)
        import_module("..registration", __package__)

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        options = self._keywords()
        if job.stack:  # Methods that search by restarting are spared that on upright sections.
            network = getattr(options.get("model"), "architecture", "correlation")
            correlates = options.get("method", "learned") == "learned" and network == "correlation"
            options.setdefault("search", job.any_angle or correlates)

        def run() -> Answer:
            if job.stack:
                stack = itkcnnreg.align_stack(job.images, **options)
                return Answer(stack.transforms, len(stack.flagged))
            pair = itkcnnreg.register(job.images[0], job.images[1], **options)
            return Answer(pair.transforms, len(pair.flagged))

        return run

    def _keywords(self) -> dict[str, Any]:
        """In the short form where there is one, as that is what users run."""
        options, stages, models = dict(self.options), [], []
        if isinstance(options.get("model"), str):
            options["model"] = _model(options["model"])
        for step in self.steps:
            name, kind = split_kind(step)
            if name not in STAGES:
                models.append(_model(name))
                name = "deformable" if models[-1].kind == "deformable" else "learned"
            stages.append(f"{name}:{kind}" if kind else name)
        if models:
            options["model"] = models if models[1:] else models[0]
        if stages[:1] == ["deformable"]:
            stages.insert(0, "learned")
        if stages[1:] not in ([], ["deformable"]):
            return options | {"stages": stages}
        if stages:
            name, kind = split_kind(stages[0])
            options |= {"method": name, "transform": kind or "rigid", "deformable": len(stages) > 1}
        return options


STAGES = "learned", "mattes", "chamfer", "deformable"


def split_kind(step: str) -> tuple[str, str]:
    """A name, and the transform model that follows it after a colon, if any."""
    name, _, kind = step.rpartition(":")
    return (name, kind) if name and kind in TransformModel.__members__ else (step, "")


@cache
def _model(name: str) -> Any:
    return itkcnnreg.load_model(name)


@dataclass
class Function(Method):
    """From a fixed and a moving image to a transform. In a stack it is chained."""

    function: Callable[..., Any]

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        function = self.function
        try:
            inspect.signature(function).bind("fixed", "moving")
            start = []
        except TypeError:  # a stage, which also takes the transform so far
            start = [sitk.TranslationTransform(job.dimension)]

        def pair(fixed: sitk.Image, moving: sitk.Image) -> sitk.Transform:
            found = function(fixed, moving, *map(sitk.Transform, start))
            return checked_transform(
                getattr(found, "transform", found), job.dimension, "its answer"
            )

        def matrix(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
            if not (found := pair(fixed, moving)).IsLinear():
                raise InputError("its answer: the stack trial takes linear transforms")
            return to_matrix(found)

        if job.stack:
            return lambda: _chained(matrix, job.images, job.blank)
        return lambda: Answer([pair(*job.images)])


class Package(NamedTuple):
    module: str
    name: str  # by which pip knows it
    dimensions: tuple[int, ...] = (2, 3)

    @property
    def installed(self) -> bool:
        """elastix's module is itk, which is always there."""
        if self.module == "itk":
            return any(metadata.distributions(name=self.name))
        return util.find_spec(self.module) is not None

    def unfit(self, job: Job) -> str | None:
        if job.dimension not in self.dimensions:
            return f"takes {self.dimensions[0]}D images only"
        return None if self.installed else f"is not installed: pip install {self.name}"


@dataclass
class LinearPeer(Method):
    """It is charged for the search for its start, but not for our cleaning of its images."""

    package: Package
    make: Callable[..., Match]
    needs_start: bool = True
    tuned: bool = False  # whether it has settings of its own for sections, which look alike
    affine: bool = False

    def unfit(self, job: Job) -> str | None:
        return self.package.unfit(job)

    def load(self) -> None:
        self.make(self.affine, 1)

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        match = self.make(self.affine, threads, *[True] * (self.tuned and job.stack))
        turns = self.needs_start * (TURNS if job.any_angle else 1)
        if job.stack:
            pairwise = partial(matched, match, turns=turns)
            return partial(_chained, pairwise, [*map(cleaned, job.images)], job.blank)
        fixed, moving = job.images
        if job.dimension == 2:
            matrix = pair_matcher(match, fixed, moving, turns)
        else:
            matrix = partial(match, _grey(fixed), _grey(moving))
        return lambda: Answer([to_linear(matrix(), Grid.of(fixed).centre)])


@dataclass
class FieldPeer(Method):
    """It starts from the answer of one of our methods, and is not charged for that."""

    package: Package
    field: Callable[[sitk.Image, sitk.Image, int], sitk.Image]
    start: Sequence[str] = ("learned",)

    def unfit(self, job: Job) -> str | None:
        return "the stack trial takes one linear method" if job.stack else self.package.unfit(job)

    def load(self) -> None:
        Ours(self.start, {}).load()
        import_module(self.package.module)

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        (start,) = Ours(self.start, {}).prepare(job, threads)().transforms
        fixed, moving = map(_grey, job.images)
        laid = sitk.Resample(moving, fixed, start, useNearestNeighborExtrapolator=True)

        def run() -> Answer:
            field = sitk.DisplacementFieldTransform(self.field(fixed, laid, threads))
            return Answer([chain(start, field)])

        return run


def _grey(image: sitk.Image) -> sitk.Image:
    """With the tissue bright, as histogram matching and centres of mass expect."""
    grey = to_grey(image)
    return to_image(grey.max() - grey if find_foreground(image).dark else grey, Grid.of(image))


def _chained(
    match: Callable[[Any, Any], np.ndarray], images: Sequence[Any], blank: Sequence[int]
) -> Answer:
    """From neighbour to neighbour, as users of a pairwise program align a stack."""
    poses, previous = list[np.ndarray](), None
    for index, image in enumerate(images):
        pose = poses[-1] if poses else np.eye(3)
        if index not in blank:
            pose, previous = pose if previous is None else match(previous, image) @ pose, image
        poses.append(pose)
    return Answer([to_linear(pose, (0, 0)) for pose in poses])
