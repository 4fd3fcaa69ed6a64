import sys

from hp_ops._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
