"""`python -m alibi_plugin` is `alibi-lm`, which is how `torchrun -m` starts it."""

import sys

from alibi_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main())
