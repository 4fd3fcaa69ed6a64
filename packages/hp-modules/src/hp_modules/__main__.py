import sys

from hp_modules._cli.main import main

sys.exit(main())
