"""`python devtools/run.py test|demo|benchmark|bits|setup [ARGS]`. Needs Python 3.10 or later."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs on whichever Python is at hand)
        sys.exit("Glyph Encoder needs Python 3.10 or later.")
    # The tasks use relative imports, so they are imported as part of their package.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    sys.exit(importlib.import_module("devtools.tasks").main(sys.argv[1:]))
