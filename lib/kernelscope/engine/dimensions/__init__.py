"""Which dimensions of a call's inputs go together, which are the batch and the padding, and resizing them."""
