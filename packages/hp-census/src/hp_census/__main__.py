import sys

from hp_census._cli import main

sys.exit(main())
