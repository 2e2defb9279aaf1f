import sys

from .script import run

run(sys.argv[1:])
