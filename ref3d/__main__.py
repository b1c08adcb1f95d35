import sys

from ref3d.cli import main

sys.exit(main())
