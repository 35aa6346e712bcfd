"""`python -m syncguard` runs the same command line as `syncguard` does."""

import sys

from syncguard.cli import main

sys.exit(main())
