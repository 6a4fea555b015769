"""What is stored, under which keys and in which format, and the two stores that hold it."""
