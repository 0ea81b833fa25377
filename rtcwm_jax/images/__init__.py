"""A uint8 image to the rows of a patch embedding."""
