import sys

from modfs._cli.main import as_program

sys.exit(as_program())
