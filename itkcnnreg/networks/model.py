"""Models and their files: safetensors with the configuration and a format version inside."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast, get_args

import safetensors
import safetensors.torch
from torch import Tensor

from ..errors import InputError
from ..options import Network, UNet
from .correlation import CorrelationNetwork
from .descriptors import VolumeEncoder
from .inputs import Inputs
from .regressors import Regressor
from .unets import FieldNetwork

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"
DEFAULT: Network = "correlation"
VOLUMES: Network = "encoder-3d"
_KEY = "itkcnnreg"
_WEIGHTS = "network."


@dataclass
class Model:
    """A network with the inputs it expects, and a record of how it was trained."""

    architecture: Network | UNet
    network: CorrelationNetwork | VolumeEncoder | Regressor | FieldNetwork
    inputs: Inputs
    training: dict[str, Any] = field(default_factory=dict)
    name: str = "unsaved"

    @classmethod
    def untrained(cls, architecture: Network | UNet, inputs: Inputs, **settings: int) -> "Model":
        if architecture in get_args(UNet):
            return cls(architecture, FieldNetwork(cast(UNet, architecture), **settings), inputs)
        if architecture == VOLUMES:
            return cls(architecture, VolumeEncoder(), inputs)
        if architecture == "correlation":
            return cls(architecture, CorrelationNetwork(**settings), inputs)
        return cls(architecture, Regressor(cast(Network, architecture), **settings), inputs)

    @property
    def kind(self) -> Literal["rigid", "deformable"]:
        return "deformable" if isinstance(self.network, FieldNetwork) else "rigid"

    @property
    def dimension(self) -> int:
        return getattr(self.network, "dimension", 2)

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process: torch cannot send shared filters as they are."""
        weights = {key: value.cpu() for key, value in self.network.state_dict().items()}
        design = self.architecture, self.inputs, self.network.settings
        return _rebuilt, (*design, weights, self.training, self.name)

    def check(self, kind: str, dimension: int) -> None:
        if self.kind != kind:
            raise InputError(f"{self.name}: is a {self.kind} model, not a {kind} one")
        if self.dimension != dimension:
            raise InputError(
                f"{self.name}: is a {self.dimension}D model, but the images are {dimension}D"
            )

    def save(self, path: str | os.PathLike[str], state: dict[str, Tensor] | None = None) -> None:
        """Write a model file. A checkpoint adds the optimiser's `state`, at full precision."""
        half = isinstance(self.network, Regressor) and state is None
        tensors = {
            _WEIGHTS + key: value.half() if half and value.is_floating_point() else value
            for key, value in self.network.state_dict().items()
        }
        tensors |= state or {}
        tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
        header = {
            "format": FORMAT,
            "kind": self.kind,
            "dimension": self.dimension,
            "network": self.architecture,
            "settings": self.network.settings,
            "inputs": vars(self.inputs),
            "training": self.training,
        }
        place = Path(path).resolve()  # An earlier file stays until this one is complete.
        partial = place.with_name(f".partial-{os.getpid()}-{place.name}")
        try:
            partial.write_bytes(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)


ModelLike: TypeAlias = Model | str | os.PathLike[str] | None


def shipped_deformable(dimension: int) -> str:
    return f"voxelmorph-{dimension}d"


def load_model(model: ModelLike = None) -> Model:
    """Load a model file or a shipped model by name; `None` is the default model."""
    if isinstance(model, Model):
        return model
    shipped = {path.stem: path for path in SHIPPED.glob("*.safetensors")}
    name = DEFAULT if model is None else os.fspath(model)
    if name not in shipped and not Path(name).is_file():
        raise InputError(f"{name}: neither a model file nor a shipped model ({', '.join(shipped)})")
    loaded, _ = read_model_file(shipped.get(name, Path(name)))
    loaded.name = name
    return loaded


shipped_model = cache(load_model)
"""For the stages, which never hand it out or change it."""


def _rebuilt(
    architecture: Any,
    inputs: Inputs,
    settings: dict[str, int],
    weights: dict[str, Tensor],
    training: dict[str, Any],
    name: str = "unsaved",
) -> Model:
    model = Model.untrained(architecture, inputs, **settings)
    model.network.load_state_dict(weights)
    model.network.eval()
    return replace(model, training=training, name=name)


def read_model_file(path: Path) -> tuple[Model, dict[str, Tensor]]:
    """The model in a file, and the other tensors stored with it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        version = int(header["format"])
        if version <= FORMAT:
            names = [key for key in tensors if key.startswith(_WEIGHTS)]
            weights = {key.removeprefix(_WEIGHTS): tensors.pop(key) for key in names}
            parts = header["network"], Inputs(**header["inputs"]), header["settings"], weights
            model = _rebuilt(*parts, header["training"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: damaged, or not an itkcnnreg model file") from error
    if version > FORMAT:
        raise InputError(f"{path}: model format {version} needs a newer itkcnnreg")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{path}: the model's weights are not finite")
    return model, tensors
