import sys

from modfs._cli.main import main

sys.exit(main())
