"""Speaks to the target: request bodies, the HTTP client, the reply parser and discovery."""
