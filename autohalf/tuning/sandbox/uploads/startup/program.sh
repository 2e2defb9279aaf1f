#!/bin/sh
# In a trial, links to this file stand on PATH before curl, git, aws and the like.
exec "$AUTOHALF_TRIAL_PYTHON" -I -S -c '
import os, runpy, sys
start = runpy.run_path(os.path.join(os.path.dirname(os.path.realpath(sys.argv[1])), "sitecustomize.py"))
start["load"]("processes").run_unless_it_uploads(sys.argv[1], sys.argv[2:])
' "$0" "$@"
