"""One inner loop on several ranks."""
