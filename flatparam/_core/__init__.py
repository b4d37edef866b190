"""The flat model and how it is called. The features build on this, and it imports none of them."""
