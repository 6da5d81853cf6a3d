"""From a method's name and a model to the method."""

from ..errors import InputError
from ..networks.model import ModelLike, load_model
from ..networks.regressors import Regressor
from ..options import MethodName
from .chamfer import Chamfer
from .correlation import Correlation
from .mattes import Mattes
from .method import Method
from .regression import Regression


def make_method(
    name: MethodName, model: ModelLike, *, lone_pair: bool
) -> tuple[Method, str | None]:
    """The method, and the name of its model if it has one."""
    if name != "learned":
        if model is not None:
            raise InputError(f"a model is for the learned method, not for {name}")
        return Mattes() if name == "mattes" else Chamfer(), None
    loaded = load_model(model)
    if isinstance(loaded.network, Regressor):
        return Regression(loaded.network, loaded.inputs), loaded.name
    return Correlation(loaded.network, loaded.inputs, lone_pair=lone_pair), loaded.name
