"""Writes scripts that show a finding without Firedamp."""
