"""One module for each subcommand.

Each has `register(add_parser)`, which adds its parser and sets the default `run`, a function from
the parsed arguments to the exit status. They import torch only inside `run`, so help is instant.
"""

import argparse
from collections.abc import Callable

AddParser = Callable[..., argparse.ArgumentParser]
