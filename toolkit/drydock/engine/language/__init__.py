"""The runbook language: its YAML, values, expressions, and SQL and shell text."""
