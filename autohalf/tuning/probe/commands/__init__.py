"""Finds the training script that a launch command such as `bash run.sh` starts, and puts the probe around it."""

import os

PLAN_VARIABLE = "AUTOHALF_TRIAL_PLAN"
FOUND = "launch.json"  # in the run's folder
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
