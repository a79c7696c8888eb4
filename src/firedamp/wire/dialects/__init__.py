"""The APIs that a target may speak, one file each."""
