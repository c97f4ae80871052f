"""What a run has done, kept in the database that it works on."""
