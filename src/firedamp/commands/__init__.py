"""What each command does, made of a runner's steps."""
