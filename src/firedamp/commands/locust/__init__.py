"""`firedamp locust`: a run whose pace Locust's users set."""
