"""Statistics and bounded summaries that checks share."""
