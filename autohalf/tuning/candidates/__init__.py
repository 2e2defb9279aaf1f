"""What a trial may try, and how its outcome is judged."""
