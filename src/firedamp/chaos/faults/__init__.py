"""The built-in kinds of fault. Every module here is imported on first use, and registers its own."""
