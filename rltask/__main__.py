import sys

from rltask.cli import main

sys.exit(main())
