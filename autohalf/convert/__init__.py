"""From a script and a recipe to changed files."""
