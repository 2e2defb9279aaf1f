"""Keeps a trial from publishing anything. Other environments' interpreters load this too, so it needs only Python."""
