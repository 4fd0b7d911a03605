from .results import Measurement as Measurement
from .results import Run as Run
from .timing import Effort as Effort
from .variants import Absent as Absent
from .variants import Timed as Timed
from .variants import Variant as Variant
