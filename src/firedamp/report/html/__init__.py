"""`report.html`: one file with no script, whose charts are SVG."""
