import sys

from syncguard.cli import main

sys.exit(main())
