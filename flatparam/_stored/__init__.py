"""Pickles that outlive the private layout."""
