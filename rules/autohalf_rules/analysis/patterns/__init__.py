"""What single rules look for: the code that they can rewrite, and what rules a rewrite out."""
