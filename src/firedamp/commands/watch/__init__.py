"""`firedamp watch`: the standing probe."""
