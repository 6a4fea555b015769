"""What an operator does to a deployment: commands, the re-ranking switch, and backups."""
