"""The rules by which single ops are cast."""
