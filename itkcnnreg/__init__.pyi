from . import stages as stages
from .api.aligned import AlignedStack as AlignedStack
from .api.aligning import align_stack as align_stack
from .api.applying import apply as apply
from .api.loading import load as load
from .api.registered import Registration as Registration
from .api.registering import register as register
from .api.scoring import Score as Score
from .api.scoring import score as score
from .api.tracked import Tracking as Tracking
from .api.tracking import track as track
from .compute import configure as configure
from .errors import InputError as InputError
from .io.images import read_image as read_image
from .io.interop import to_itk as to_itk
from .io.volume import write_image as write_image
from .networks.model import Model as Model
from .networks.model import load_model as load_model
from .training.deformable import train_deformable as train_deformable
from .training.rigid import train_rigid as train_rigid

__version__: str
