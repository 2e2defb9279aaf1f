"""Runs inside a trial's process: starts the script, watches its steps and stops it. Imports no Optuna or libcst."""
