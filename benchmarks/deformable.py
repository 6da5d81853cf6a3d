"""Deformable methods on sets of pairs, some with networks that are trained on the set."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from field_cases import SETS

import itkcnnreg
from itkcnnreg.benchmarking.methods import Answer, Job, Ours
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.stages import Deformable
from itkcnnreg.stages.stage import Chain, Pair


@dataclass
class StageOnly(Ours):
    """Timed as a peer is: from grey images and the rigid result to an ITK field, unjudged."""

    def prepare(self, job: Job, threads: int) -> Callable[[], Answer]:
        (rigid,) = super().prepare(job, threads)().transforms
        pair, stage = Pair(*map(MaskedImage.read, job.images)), Deformable()
        start = Chain(pair.fixed.grid.centre).then(rigid)
        return lambda: Answer([stage.estimate(pair, start, True).chain.transform])


ALONE = {"deformable": True, "refine": False}  # so that no optimisation hides a network's part
OURS = {
    "default": "deformable",
    "network": ALONE,
    "rigid": "learned",
    "field-only": StageOnly(["learned"], {}),
}
TRAINED = {
    network + suffix: {"network": network, "input": kind, "from_scratch": True, "steps": 300}
    for network in ("voxelmorph", "localnet")
    for suffix, kind in (("", "image"), ("-edges", "edges"))
}


def fields(
    name: str,
    data: Path | None,
    output: Path,
    methods: list[str],
    pairs: int = 20,
    steps: int | None = None,
    **options: Any,
) -> list[dict]:
    """`methods` may also name peers, and "tuned": the shipped model, trained on with labels."""
    cases, chosen = SETS[name](data), {}
    for method in methods:
        if method not in (*TRAINED, "tuned"):
            chosen[method] = OURS.get(method, method)
        elif cases.training:
            settings = TRAINED.get(method, {"labels": cases.labels})
            settings = settings | ({"steps": steps} if steps else {})
            model = output / "models" / f"{name}-{method}.safetensors"
            if not model.exists():
                itkcnnreg.train_deformable(cases.training, model, **settings, overwrite=True)
            chosen[method] = ALONE | {"model": str(model), "refine": method == "tuned"}
    return itkcnnreg.benchmark(cases.pairs[:pairs], output / name, methods=chosen, **options)
