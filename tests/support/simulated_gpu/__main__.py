import sys

from raytrain.__main__ import main
from tests.support.children import use_preload_of_tests

use_preload_of_tests()
sys.exit(main())
