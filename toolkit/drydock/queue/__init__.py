"""The client, the worker and the supervisor: thin layers over the SQL functions."""
