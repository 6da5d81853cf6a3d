from . import stages as stages
from .alignment import align_stack as align_stack
from .applying import apply as apply
from .benchmarking.running import benchmark as benchmark
from .compute import configure as configure
from .errors import InputError as InputError
from .evaluation import Evaluation as Evaluation
from .evaluation import evaluate as evaluate
from .io.corrections import Corrections as Corrections
from .io.interop import to_itk as to_itk
from .io.volume import write_image as write_image
from .io.whole import read_image as read_image
from .networks.model import Model as Model
from .networks.model import load_model as load_model
from .registration import register as register
from .results.loading import load as load
from .results.movie import Tracking as Tracking
from .results.pair import Registration as Registration
from .results.stack import AlignedStack as AlignedStack
from .scoring import Score as Score
from .scoring import score as score
from .tracking import track as track
from .training.deformable import train_deformable as train_deformable
from .training.rigid import train_rigid as train_rigid
from .verification import verify as verify

__version__: str
