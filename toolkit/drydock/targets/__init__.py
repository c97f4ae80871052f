"""One interface to every queue system that runbooks can drive."""
