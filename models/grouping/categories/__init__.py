"""Classifies results into a taxonomy, with linear SVMs learned from labelled pages."""
