import sys

from chainlift.cli import main

sys.exit(main())
