"""Takes a run through its steps."""
