"""Classifies results into a taxonomy (a "facet"), with linear SVMs learned from labelled documents."""
