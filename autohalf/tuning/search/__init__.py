"""Proposes trials, runs them, and picks the winner."""
