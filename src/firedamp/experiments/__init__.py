"""Requests in arms that differ in one thing."""
