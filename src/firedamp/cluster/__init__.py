"""Ray: the embedded start, and the actors that host drivers and the collector."""
