"""The rules for what travels to the GPU and back."""
