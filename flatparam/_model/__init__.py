"""FlatModule, the owner of its memory, and what ``flatten`` refuses."""
