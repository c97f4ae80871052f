"""What an action sees: its context, the operator, and the processes of its commands."""
