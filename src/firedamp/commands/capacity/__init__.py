"""`firedamp capacity`: the search for the highest rate within the objectives."""
