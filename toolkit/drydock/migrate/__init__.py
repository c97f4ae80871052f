"""Reading migration folders, the ledger, and applying files under lock limits."""
