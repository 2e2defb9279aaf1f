"""What converted scripts run on. Needs torch and nothing else."""
