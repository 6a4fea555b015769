"""A mixture of click models: each user has one goal, and clicks the results that belong to it."""
