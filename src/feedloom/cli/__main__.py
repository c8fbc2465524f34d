import sys

from feedloom.cli import main

sys.exit(main())
