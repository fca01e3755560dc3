"""`python -m tests.gpu.stand_in COMMAND...`"""

import os
import sys

from tests.gpu.stand_in import environment

os.execvpe(sys.argv[1], sys.argv[1:], environment())
