"""What a run shows about a script, for the tuner to decide what is worth trying and how."""
