import sys

from raytrain.__main__ import main

sys.exit(main())
