"""What an operator does to a deployment: orders, and backups."""
