"""Sets runs and searches against each other."""
