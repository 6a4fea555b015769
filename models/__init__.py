"""What is learned. Pure logic: no I/O, and the time is always an argument."""
