"""Groups a result list into folders, by goal or by category."""
