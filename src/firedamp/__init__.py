"""Firedamp: a load and chaos tester that asks whether each answer should have come at all."""
