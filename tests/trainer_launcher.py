"""Like `benchmarks.offline`, but without the trainer's own plots, which take half of a short run.

python -m tests.trainer_launcher MODULE [ARGS...]

anchors.png is still saved, because a child process draws it.
"""

import sys
from unittest import mock

from matplotlib.figure import Figure

from benchmarks import offline

if __name__ == "__main__":
    sys.modules["seaborn"] = mock.MagicMock()
    Figure.savefig = lambda *args, **kwargs: None
    offline.main()
