"""The ways to take a node down and bring it back."""
