"""Drives a queue that has no fence of its own, through a trigger on its claim. A short file describes the queue."""
