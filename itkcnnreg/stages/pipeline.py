"""From the names of a method and of models to the stages that match images."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..compute import device
from ..errors import InputError
from ..networks.correlation import CorrelationNetwork
from ..networks.model import DEFAULT, Model, ModelLike, load_model, shipped_deformable
from ..networks.regressors import Regressor
from ..options import MethodName
from ..pairwise.chamfer import Chamfer
from ..pairwise.mattes import Mattes
from ..pairwise.regression import Regression
from .deformable import Deformable
from .learned import Correlation
from .matching import Method

Models: TypeAlias = ModelLike | Sequence[ModelLike]

_STIFFNESS = 0.25, 32
_shipped = cache(load_model)  # never handed out, so never changed


class Stages(NamedTuple):
    method: MethodName
    rigid: Method  # used in 2D; volumes have a search of their own
    deformable: Deformable | None
    settings: dict[str, str | float | bool | None]


def make_stages(
    method: MethodName,
    models: Models,
    *,
    dimension: int = 2,
    deformable: bool = False,
    stiffness: float = 1.0,
    refine: bool = True,
    remote: bool = False,
) -> Stages:
    """A `remote` rigid stage stays on the CPU, to be sent to workers."""
    chosen = models_by_kind(models, dimension)
    if "rigid" in chosen and method != "learned":
        raise InputError(f"a rigid model is for the learned method, not for {method}")
    if not deformable and ("deformable" in chosen or stiffness != 1):
        what = "stiffness" if stiffness != 1 else f"{chosen['deformable'].name}: this model"
        raise InputError(f"{what} is for deformable registration; give --deformable too")
    if not _STIFFNESS[0] <= stiffness <= _STIFFNESS[1]:
        raise InputError(f"stiffness {stiffness}: give {_STIFFNESS[0]} to {_STIFFNESS[1]}")

    settings: dict[str, str | float | bool | None] = {"method": method, "model": None}
    rigid: Method = Chamfer() if method == "chamfer" else Mattes()
    if method == "learned" and dimension == 2:
        model = chosen.get("rigid") or _shipped(DEFAULT)
        settings["model"] = (
            str(Path(model.name).absolute()) if Path(model.name).is_file() else model.name
        )
        model.network.to("cpu" if remote else device())
        if isinstance(model.network, Regressor):
            rigid = Regression(model.network, model.inputs)
        elif isinstance(model.network, CorrelationNetwork):
            rigid = Correlation(model.network, model.inputs)
    if not deformable:
        return Stages(method, rigid, None, settings)
    model = chosen.get("deformable") or _shipped(shipped_deformable(dimension))
    stage = Deformable.of(model, stiffness, refine)
    settings |= {"deformable": model.name, "stiffness": float(stiffness)}
    return Stages(method, rigid, stage, settings)


def models_by_kind(models: Models, dimension: int) -> dict[str, Model]:
    chosen: dict[str, Model] = {}
    for given in models if isinstance(models, list | tuple) else [models]:
        if given is None:
            continue
        model = load_model(given)  # type: ignore[arg-type]
        if model.kind in chosen:
            raise InputError(f"{model.name}: is a second {model.kind} model; give one of each kind")
        if model.dimension != dimension:
            raise InputError(
                f"{model.name}: is a {model.dimension}D model, but the images are {dimension}D"
            )
        chosen[model.kind] = model
    return chosen
