"""The ways to take a node down and bring it back. Every module here is imported on first use, and registers one."""
