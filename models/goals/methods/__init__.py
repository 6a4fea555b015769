"""Ways to find goals in a query's pages, one a module."""
