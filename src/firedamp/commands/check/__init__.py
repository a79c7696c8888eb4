"""`firedamp check`: the pre-launch audit."""
