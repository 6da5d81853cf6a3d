from .chamfer import Chamfer as Chamfer
from .deformable import Deformable as Deformable
from .landmarks import Landmarks as Landmarks
from .learned import Learned as Learned
from .mattes import Mattes as Mattes
