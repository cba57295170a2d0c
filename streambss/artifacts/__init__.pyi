from .artifact import Artifact as Artifact
from .events import ArtifactEvent as ArtifactEvent
from .functions import find as find
from .functions import remove as remove
from .remover import ArtifactRemover as ArtifactRemover
