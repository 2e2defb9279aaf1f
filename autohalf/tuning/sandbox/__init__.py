"""Keeps a trial's writes away from the user's files, and its processes from outliving it."""
