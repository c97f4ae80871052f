"""A runbook as a psql script, for doing it by hand."""
